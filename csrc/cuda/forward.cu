// The forward pass. Each stage multiplies its operands in bulk and runs its cells.
#include "cuda/operands.cuh"
#include "cuda/product.cuh"
#include "cuda/time_loop.cuh"

namespace cwt::cuda {
namespace {

template <class T>
struct State {
  Tensor<T> h, c;
};

template <class T>
struct LoadInitialState {
  State<T> state;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return layout.batch * band.units;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, band.units);
    const int own = place.column, unit = layout.unit(band, own);
    const T h = state.h.load(band.direction, place.row, unit);
    Cells<T>(layout, band).h(place.row - layout.batch, own) = h;
    const Carry<T> carry(layout, band, place.row, own);
    carry.first_c() = carry.last_c() =
        layout.cell == Cell::kGru ? h : state.c.load(band.direction, place.row, unit);
    if (band.method == Method::kStepwise) {
      layout.operands().store(band.step_inputs + place.row * padded(band.units) + own, h);
    }
  }
};

// The reserve is sized for any clock, and is an operator's output, so none of it may stay
// unwritten.
template <class T>
struct ClearUnused {
  int64_t begin, end;

  CWT_INLINE int64_t count(const Layout<T>&, const BandPlan&) const {
    return end > begin ? end - begin : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan&, int64_t index) const {
    layout.reserve[begin + index] = 0;
  }
};

// Fires some units of a parallel band, and hands their h to the bands that fire on the next step.
template <class T>
CWT_DEVICE void fire_parallel(const Layout<T>& layout, const BandPlan& band,
                              const Timeline<T>& timeline, int64_t visit, Span units, int stride) {
  const Cells<T> cells(layout, band);
  const int64_t row = timeline.buffer_row(visit), step = timeline.step(visit);
  const bool last = step == timeline.schedule.steps - 1;
#pragma unroll 1
  for (int unit = units.begin; unit < units.end; unit += stride) {
    const Carry<T> carry(layout, band, timeline.row, unit);
    T c = step == 0 ? carry.first_c() : 0;
    cells.record(row, unit, cells.fire(cells.bulk_sums(row, unit), c));
    if (last) carry.last_c() = c;
  }
  if (last) return;
#pragma unroll 1
  for (int other = band.index + layout.directions; other < layout.band_count;
       other += layout.directions) {
    const BandPlan& reader = layout.band(other);
    if (reader.column_of(band) >= reader.width) continue;
    const Timeline<T> reads(layout, reader, timeline.row);
    const int64_t read = reads.visit_on(step + 1);
    if (read == reads.kNone) continue;
    const int64_t first = reader.operand(reads.buffer_row(read)) + reader.column_of(band);
#pragma unroll 1
    for (int unit = units.begin; unit < units.end; unit += stride) {
      layout.operands().store(first + unit, cells.h(row, unit));
    }
  }
}

// After our own product, in its launch. Such a band's rows are in the order of its firings.
template <class T>
struct FireInEpilogue {
  CWT_DEVICE void operator()(const Layout<T>& layout, int index, int row, int column) const {
    const BandPlan& band = layout.band(index);
    if (band.recurrent()) return;
    const int firing =
        layout.packed ? last_where(static_cast<int>(band.firings),
                                   [&](int each) { return layout.first_row(band, each) <= row; })
                      : row / static_cast<int>(layout.batch);
    const Timeline<T> timeline(layout, band, row - layout.first_row(band, firing));
    const int end = static_cast<int>(smaller((column + 4) / layout.gates, band.units));
    fire_parallel(layout, band, timeline, timeline.firing(firing), {column / layout.gates, end}, 1);
  }
};

template <class T>
struct FireAfterCublas {
  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    const bool waiting = band.cublas && !band.recurrent();
    return waiting ? band.firings * layout.batch * lanes_for(band.units) : 0;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = lanes_for(band.units);
    const Place place(index, layout.batch, lanes);
    const Timeline<T> timeline(layout, band, place.row);
    if (place.outer >= timeline.visits) return;
    fire_parallel(layout, band, timeline, place.outer, {place.column, band.units}, lanes);
  }
};

// Finishes one visit of a stepwise band, and leaves h for the next one's product.
template <class T>
struct FireOnce {
  int64_t visit;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return layout.batch * band.units;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, band.units);
    const Timeline<T> timeline(layout, band, place.row);
    if (visit >= timeline.visits) return;
    const Cells<T> cells(layout, band);
    const int64_t row = timeline.buffer_row(visit);
    const int unit = place.column;
    Quad<T> sums = cells.bulk_sums(row, unit);
    sums.add(cells.load(layout.scratch + band.step_outputs + place.row * padded(layout.sums(band)),
                        unit));
    const auto firing = cells.fire(sums, Carry<T>(layout, band, place.row, unit).last_c());
    cells.record(row, unit, firing);
    layout.operands().store(band.step_inputs + place.row * padded(band.units) + unit, firing.h);
  }
};

// Spreads the firings over all steps, in the caller's order of units.
template <class T>
struct StoreOutput {
  Tensor<T> output;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return band.steps * layout.batch * row_lanes(band.units);
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const int lanes = row_lanes(band.units), first = band.direction * layout.hidden;
    const Place place(index, layout.batch, lanes);
    const Timeline<T> timeline(layout, band, place.row);
    if (place.outer >= timeline.schedule.steps) return;
    const UnitMap units = layout.units(band);
    const T* h = timeline.h_after(place.outer);
    const int64_t outer = timeline.outer(place.outer);
    copy_row<T>(
        place.column, lanes, band.units, [&](int own) { return h ? h[own] : 0; },
        [&](int own, T value) { output.store(outer, place.row, first + units(own), value); });
  }
};

template <class T>
struct StoreFinalState {
  State<T> state;

  CWT_INLINE int64_t count(const Layout<T>& layout, const BandPlan& band) const {
    return layout.batch * band.units;
  }

  CWT_DEVICE void operator()(const Layout<T>& layout, const BandPlan& band, int64_t index) const {
    const Place place(index, layout.batch, band.units);
    const Timeline<T> timeline(layout, band, place.row);
    const T* h = timeline.h_after(timeline.schedule.steps - 1);
    const int own = place.column, unit = layout.unit(band, own);
    state.h.store(band.direction, place.row, unit, h ? h[own] : 0);
    state.c.store(band.direction, place.row, unit,
                  h ? Carry<T>(layout, band, place.row, own).last_c() : 0);
  }
};

template <class T>
void multiply_in_bulk(const Plan<T>& plan, Span stage) {
  Products<T, FireInEpilogue<T>> products(plan.layout, plan.context);
  for (int index = stage.begin; index < stage.end; ++index) {
    const BandPlan& band = plan.bands[index];
    const int sums = plan.layout.sums(band);
    for (const auto [begin, end, width] : plan.row_groups[index]) {
      const Span columns{band.input_column, width};
      T* out = plan.layout.reserve + band.gates + int64_t{begin} * sums;
      products.add({plan.operands(band, {begin, end}, columns),
                    plan.weights(band, columns).transposed(),
                    {out, end - begin, sums, sums},
                    index},
                   band.cublas);
    }
  }
  products.finish();
}

template <class T>
void step_forward(const Plan<T>& plan, Span stage) {
  const int64_t batch = plan.layout.batch;
  const int64_t visits =
      std::max(plan.bands[stage.begin].firings, plan.bands[stage.end - 1].firings);
  Products<T, FireInEpilogue<T>> products(plan.layout, plan.context);
  for (int64_t visit = 0; visit < visits; ++visit) {
    for (int index = stage.begin; index < stage.end; ++index) {
      const BandPlan& band = plan.bands[index];
      const int sums = plan.layout.sums(band);
      products.add({plan.operand_matrix(band.step_inputs, batch, band.units, padded(band.units)),
                    plan.weights(band, {0, band.units}).transposed(),
                    plan.matrix(band.step_outputs, batch, sums, padded(sums)), index},
                   true);
    }
    plan.run(on(stage, FireOnce<T>{visit}));
  }
}

template <class T>
void run_window(const Plan<T>& plan, const Problem& problem, const State<T>& initial,
                const View& output, const State<T>& final, int64_t reserve_size) {
  const Span all = plan.all();
  const GatherOperands<T> gather{problem.input, initial.h, plan.pass};
  // Under hold, a stage's operands have to wait for the time loops before it.
  const bool hold = problem.config.hold;
  plan.run(on(all, PackWeights<T>{problem.parameters}),
           on(all, PackTiles<T>{problem.parameters, plan.pass}),
           on(all, PackFragments<T>{problem.parameters, plan.pass}),
           on(all, LoadInitialState<T>{initial}), on(hold ? plan.stages[0] : all, gather),
           on({0, 1}, ClearUnused<T>{plan.reserve_used, reserve_size}));
  for (const Span stage : plan.stages) {
    if (hold && stage.begin > 0) plan.run(on(stage, gather));
    multiply_in_bulk(plan, stage);
    plan.run(on(stage, FireAfterCublas<T>{}));
    run_time_loop(plan, stage);
    if (plan.bands[stage.begin].method == Method::kStepwise) step_forward(plan, stage);
  }
  plan.run(on(all, StoreOutput<T>{output}), on(all, StoreFinalState<T>{final}));
}

// Cuts the sequence into windows of at most `rows` rows, or else of one step. The reverse
// direction takes them from the end.
std::vector<Window> windows_of(const Problem& problem, int64_t rows) {
  std::vector<int64_t> edges{0};
  int64_t filled = 0;
  for (int64_t position = 0; position < problem.steps; ++position) {
    filled += problem.rows(position);
    if (filled <= rows || position == edges.back()) continue;
    edges.push_back(position);
    filled = problem.rows(position);
  }
  edges.push_back(problem.steps);
  std::vector<Window> windows;
  for (size_t low = 0, high = edges.size() - 1; high > 0; ++low, --high) {
    windows.push_back(
        {{edges[low], edges[high - 1]}, {edges[low + 1], edges[high]}, problem.h0 || low > 0});
  }
  return windows;
}

// The sums of a whole sequence are many times its output, so inference takes it a window at a
// time, and carries the state in T.
template <class T>
void run_in_windows(const Problem& problem, const Results& results, int64_t rows,
                    const Context& context) {
  std::vector<Plan<T>> plans;
  int64_t scratch_used = 0;
  for (const Window& window : windows_of(problem, rows)) {
    plans.emplace_back(problem, Pass::kForward, window, false, NeedsInputGrad{}, context);
    scratch_used = std::max(scratch_used, plans.back().scratch_used);
  }
  const int64_t hidden = problem.config.hidden_size, each = problem.batch * hidden;
  T* scratch = allocate_scratch<T>(scratch_used + 2 * problem.directions * each, context);
  const auto carried = [&](int which) {
    return View{true,
                scratch + scratch_used + which * problem.directions * each,
                sizeof(T) == sizeof(float) ? Dtype::kFloat32 : Dtype::kFloat64,
                problem.input.device,
                3,
                {problem.directions, problem.batch, hidden},
                {each, hidden, 1}};
  };
  const State<T> first{problem.h0, problem.c0}, last{results.h_n, results.c_n};
  const State<T> between{carried(0), carried(1)};
  for (Plan<T>& plan : plans) {
    plan.bind(scratch, {});
    run_window(plan, problem, &plan == &plans.front() ? first : between, results.output,
               &plan == &plans.back() ? last : between, 0);
  }
}

}  // namespace

template <class T>
void forward(const Problem& problem, const Results& results, const View& reserve,
             const Context& context) {
  Plan<T> plan(problem, Pass::kForward, Window::whole(problem), reserve.given, {}, context);
  // The other half of the output's size is room for the weights, the state and uneven windows.
  const int64_t output_bytes = problem.total_rows * problem.directions *
                               problem.config.hidden_size * element_bytes(problem.input.dtype);
  const int64_t allowed = std::max(output_bytes / 2, context.options.min_scratch_bytes);
  if (!reserve && plan.firing_bytes > allowed) {
    const double share = static_cast<double>(allowed) / plan.firing_bytes;
    return run_in_windows<T>(problem, results, problem.total_rows * share, context);
  }
  plan.bind(allocate_scratch<T>(plan.scratch_used, context), reserve);
  run_window(plan, problem, {problem.h0, problem.c0}, results.output, {results.h_n, results.c_n},
             reserve.shape[0]);
}

template void forward<float>(const Problem&, const Results&, const View&, const Context&);
template void forward<double>(const Problem&, const Results&, const View&, const Context&);

}  // namespace cwt::cuda
