// The backward pass, fastest stage first. Every gradient is gathered by the one thread that owns
// it, in a fixed order, so there are no atomics and the result repeats bit for bit.
#include "cuda/operands.cuh"
#include "cuda/product.cuh"
#include "cuda/time_loop.cuh"

namespace cwt::cuda {
namespace {

template <class T>
struct GradOutputs {
  Tensor<T> output, h_n, c_n;

  // The gradient of a visit's h from all but the band's own recurrence, for a lane's four units.
  CWT_DEVICE Quad<T> collect(const Layout<T>& layout, const BandPlan& band,
                             const Timeline<T>& timeline, int64_t visit, int lane) const {
    const UnitMap units = layout.units(band);
    const int first_output = band.direction * layout.hidden;
    Quad<T> total = {};
    const auto add = [&](auto load) {
      Quad<T> values = {};
      each_of_four(lane, lanes_for(band.units), band.units,
                   [&](int i, int own) { values.at[i] = load(own); });
      total.add(values);
    };
    // It is the band's state after each step from `begin` up to `end`.
    const int64_t steps = timeline.schedule.steps, row = timeline.row;
    const int64_t begin = visit == timeline.kInitial ? -1 : timeline.step(visit);
    const int64_t end = band.recurrent() ? smaller(timeline.step(visit + 1), steps) : begin + 1;
    if (end == steps) {
      add([&](int own) { return h_n.load(band.direction, row, units(own)); });
    }
#pragma unroll 1
    for (int64_t step = begin < 0 ? 0 : begin; output.given() && step < end; ++step) {
      const int64_t outer = timeline.outer(step);
      add([&](int own) { return output.load(outer, row, first_output + units(own)); });
    }

#pragma unroll 1
    for (int other = band.index; other < layout.band_count; other += layout.directions) {
      const BandPlan& reader = layout.band(other);
      const int first = reader.column_of(band);
      if (first < reader.d_operand_begin || first >= reader.width) continue;
      const Timeline<T> reads(layout, reader, row);
#pragma unroll 1
      for (int64_t read = reads.latest(begin) + 1; read < reads.visits && reads.step(read) <= end;
           ++read) {
        const T* d_h = layout.scratch + (reader.d_operand(reads.buffer_row(read)) + first);
        add([&](int own) { return d_h[own]; });
      }
    }
    return total;
  }

  CWT_DEVICE T d_c_n(const Layout<T>& layout, const BandPlan& band, int64_t row, int own) const {
    return c_n.load(band.direction, row, layout.unit(band, own));
  }
};

// A recurrent band carries the gradient of c from c_n to c0.
template <class T>
struct StartCellGradient {
  GradOutputs<T> grad_outputs;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return band.recurrent() ? layout.batch * band.units : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, band.units);
    Carry<T>(layout, band, place.row, place.column).d_c() =
        grad_outputs.d_c_n(layout, band, place.row, place.column);
  }
};

// Collects every firing's gradient. A recurrent band stores it; a parallel one can use it at once.
template <class T>
struct CollectFirings {
  GradOutputs<T> grad_outputs;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return band.firings * layout.batch * lanes_for(band.units);
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = lanes_for(band.units);
    const Place place(index, layout.batch, lanes);
    const Timeline<T> timeline(layout, band, place.row);
    if (place.outer >= timeline.visits) return;
    const Quad<T> dh = grad_outputs.collect(layout, band, timeline, place.outer, place.column);
    const int64_t row = timeline.buffer_row(place.outer), step = timeline.step(place.outer);
    const Cells<T> cells(layout, band);
    if (band.recurrent()) {
      each_of_four(place.column, lanes, band.units,
                   [&](int i, int own) { cells.d_h(row, own) = dh.at[i]; });
      return;
    }
    const bool first = step == 0, last = step == timeline.schedule.steps - 1;
    each_of_four(place.column, lanes, band.units, [&](int i, int own) {
      T dc = last ? grad_outputs.d_c_n(layout, band, place.row, own) : 0;
      cells.differentiate(row, own, cells.saved(row, own), dh.at[i], dc);
      if (first) Carry<T>(layout, band, place.row, own).d_c() = dc;
    });
  }
};

// Differentiates one visit of a stepwise band, and leaves its d_sums for the next product.
template <class T>
struct DifferentiateOnce {
  int64_t visit;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return layout.batch * band.units;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, band.units);
    const Timeline<T> timeline(layout, band, place.row);
    const Cells<T> cells(layout, band);
    const int unit = place.column;
    Quad<T> d_sums = {};
    if (visit < timeline.visits) {
      const T carried =
          visit + 1 < timeline.visits
              ? layout.scratch[band.step_outputs + place.row * padded(band.units) + unit]
              : 0;
      const int64_t row = timeline.buffer_row(visit);
      if (visit == timeline.kInitial) {
        cells.d_h(row, unit) = carried;
        return;
      }
      d_sums =
          cells.differentiate(row, unit, cells.saved(row, unit), cells.d_h(row, unit) + carried,
                              Carry<T>(layout, band, place.row, unit).d_c());
    }
    cells.store(layout.operands(), band.step_inputs + place.row * padded(layout.sums(band)), unit,
                d_sums);
  }
};

template <class T>
struct StoreInputGradient {
  Tensor<T> input;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan&) const {
    return input.given() ? layout.steps * layout.batch * lanes_for(layout.inputs) : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan&, int64_t index) const {
    const int lanes = lanes_for(layout.inputs);
    const Place place(index, layout.batch, lanes);
    if (place.outer >= layout.length(place.row)) return;
    Quad<T> total = {};
#pragma unroll 1
    for (int other = 0; other < layout.band_count; ++other) {
      const BandPlan& reader = layout.band(other);
      const Timeline<T> reads(layout, reader, place.row);
      const int64_t step = reads.schedule.position(place.outer);  // which is its own inverse
      const int64_t visit = reads.visit_on(step);
      if (visit == reads.kNone) continue;
      const T* d_input =
          layout.scratch + (reader.d_operand(reads.buffer_row(visit)) + reader.input_column);
      each_of_four(place.column, lanes, layout.inputs,
                   [&](int i, int column) { total.at[i] += d_input[column]; });
    }
    const int64_t outer = layout.outer(place.outer);
    each_of_four(place.column, lanes, layout.inputs,
                 [&](int i, int column) { input.store(outer, place.row, column, total.at[i]); });
  }
};

template <class T>
struct StoreStateGradient {
  GradOutputs<T> grad_outputs;
  Tensor<T> h0, c0;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return h0.given() ? layout.batch * lanes_for(band.units) : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = lanes_for(band.units);
    const Place place(index, layout.batch, lanes);
    const Timeline<T> timeline(layout, band, place.row);
    const Quad<T> dh =
        grad_outputs.collect(layout, band, timeline, timeline.kInitial, place.column);
    const bool reads_c0 = band.recurrent() || timeline.first_step == 0;
    each_of_four(place.column, lanes, band.units, [&](int i, int own) {
      const int unit = layout.unit(band, own);
      const T carried =
          band.recurrent() ? Cells<T>(layout, band).d_h(place.row - layout.batch, own) : 0;
      const T dc = reads_c0 ? Carry<T>(layout, band, place.row, own).d_c() : 0;
      h0.store(band.direction, place.row, unit,
               dh.at[i] + carried + (layout.cell == Cell::kGru ? dc : 0));
      c0.store(band.direction, place.row, unit, dc);
    });
  }
};

// Undoes PackWeights, with zeros for the entries that are not wired.
template <class T>
struct StoreWeightGradients {
  LayerWeights<T> gradients;

  static CWT_INLINE int lanes(const Layout<T>& layout, const BandPlan& band) {
    // Partial products make each entry a long chain of loads.
    return band.d_weight_parts > 1 ? round_up(layout.inputs + layout.hidden + 1, kWarp)
                                   : row_lanes(layout.inputs + layout.hidden);
  }

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return gradients.of[0].hidden.given() ? int64_t{layout.sums(band)} * lanes(layout, band) : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int64_t sums = layout.sums(band);
    const int lanes = this->lanes(layout, band), width = band.width, parts = band.d_weight_parts;
    const Place place(index, sums, lanes);
    const T* const row = layout.scratch + band.d_weights + place.row * width;
    const WeightRows rows = layout.weight_rows(band, static_cast<int>(place.row));
    const auto& own = gradients.of[band.direction];
    // Each run of columns starts at the lane where the last one ended.
    int lane = place.column;
    const auto spread = [&](int first, int columns, auto store) {
      const auto total = [&](int column) {
        return sum_parts(row + first + column, first + column < width ? parts : 0, sums * width);
      };
      copy_row<T>(lane, lanes, columns, total, store);
      lane -= columns % lanes;
      if (lane < 0) lane += lanes;
    };
    spread(band.input_column, layout.inputs + 1, [&](int column, T value) {
      const bool bias = column == layout.inputs;
      if (bias && rows.hidden != rows.kNone) own.hidden_bias.store(0, 0, rows.hidden, value);
      if (rows.input == rows.kNone) return;
      bias ? own.input_bias.store(0, 0, rows.input, value)
           : own.input.store(0, rows.input, column, value);
    });
    if (rows.hidden == rows.kNone) return;
#pragma unroll 1
    for (int other = band.direction; other < layout.band_count; other += layout.directions) {
      const BandPlan& source = layout.band(other);
      const UnitMap units = layout.units(source);
      spread(other <= band.index ? band.column_of(source) : width, source.units,
             [&](int unit, T value) { own.hidden.store(0, rows.hidden, units(unit), value); });
    }
  }
};

template <class T>
void step_backward(const Plan<T>& plan, Span stage) {
  const int64_t batch = plan.layout.batch;
  Products<T> products(plan.layout, plan.context);
  for (int64_t visit = plan.bands[stage.begin].firings - 1; visit >= 0; --visit) {
    plan.run(on(stage, DifferentiateOnce<T>{visit}));
    for (int index = stage.begin; index < stage.end; ++index) {
      const BandPlan& band = plan.bands[index];
      const int sums = plan.layout.sums(band);
      products.add({plan.operand_matrix(band.step_inputs, batch, sums, padded(sums)),
                    plan.weights(band, {0, band.units}),
                    plan.matrix(band.step_outputs, batch, band.units, padded(band.units)), index},
                   true);
    }
  }
  plan.run(on(stage, DifferentiateOnce<T>{Timeline<T>::kInitial}));
}

template <class T>
Matrix d_sums(const Plan<T>& plan, const BandPlan& band, Span rows) {
  const int sums = plan.layout.sums(band);
  return plan.operand_matrix(band.d_sums + int64_t{rows.begin} * padded(sums),
                             rows.end - rows.begin, sums, padded(sums));
}

template <class T>
void add_operand_gradients(const Plan<T>& plan, const BandPlan& band, Products<T>& products) {
  const int first = band.d_operand_begin;
  for (const auto [begin, end, width] : plan.row_groups[band.index]) {
    products.add(
        {d_sums(plan, band, {begin, end}), plan.weights(band, {first, width}),
         plan.matrix(band.d_operand(begin) + first, end - begin, width - first, band.width - first),
         band.index},
        band.cublas);
  }
}

// The columns that a group has beyond the next are alive in it and in all the groups before.
template <class T>
void add_weight_gradients(const Plan<T>& plan, const BandPlan& band, Products<T>& products) {
  const std::vector<RowGroup>& groups = plan.row_groups[band.index];
  for (size_t index = 0; band.d_weight_parts > 0 && index < groups.size(); ++index) {
    const Span rows{0, groups[index].end};
    const Span columns{index + 1 < groups.size() ? groups[index + 1].width : 0,
                       groups[index].width};
    products.add({d_sums(plan, band, rows).transposed(), plan.operands(band, rows, columns),
                  plan.matrix(band.d_weights + columns.begin, plan.layout.sums(band),
                              columns.end - columns.begin, band.width),
                  band.index, band.d_weight_parts},
                 band.cublas);
  }
}

}  // namespace

template <class T>
void backward(const Problem& problem, const View& reserve, const Results& given,
              const Gradients& gradients, const Context& context) {
  const NeedsInputGrad needs{gradients.input.given, gradients.parameters[0].input.given};
  Plan<T> plan(problem, Pass::kBackward, Window::whole(problem), true, needs, context);
  plan.bind(allocate_scratch<T>(plan.scratch_used, context), reserve);
  const GradOutputs<T> grad_outputs{given.output, given.h_n, given.c_n};
  const CollectFirings<T> collect{grad_outputs};
  const Span all = plan.all();

  plan.run(on(all, PackWeights<T>{problem.parameters}),
           on(all, PackTiles<T>{problem.parameters, plan.pass}),
           on(all, PackFragments<T>{problem.parameters, plan.pass}),
           on(all, GatherOperands<T>{problem.input, problem.h0, plan.pass}),
           on(all, StartCellGradient<T>{grad_outputs}), on(plan.stages.back(), collect));
  Products<T> products(plan.layout, context);
  for (auto stage = plan.stages.rbegin(); stage != plan.stages.rend(); ++stage) {
    products.finish();
    if (stage != plan.stages.rbegin()) plan.run(on(*stage, collect));
    run_time_loop(plan, *stage);
    if (plan.bands[stage->begin].method == Method::kStepwise) step_backward(plan, *stage);
    for (int index = stage->begin; index < stage->end; ++index) {
      add_operand_gradients(plan, plan.bands[index], products);
    }
  }
  for (const BandPlan& band : plan.bands) add_weight_gradients(plan, band, products);
  products.finish();
  plan.run(on(all, StoreWeightGradients<T>{gradients.parameters}),
           on({0, 1}, StoreInputGradient<T>{gradients.input}),
           on(all, StoreStateGradient<T>{grad_outputs, gradients.h0, gradients.c0}));
}

template void backward<float>(const Problem&, const View&, const Results&, const Gradients&,
                              const Context&);
template void backward<double>(const Problem&, const View&, const Results&, const Gradients&,
                               const Context&);

}  // namespace cwt::cuda
