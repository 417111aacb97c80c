// One firing of one unit, on a band's buffers.
// A Quad carries a gated unit's four sums, or an Elman unit's only one. A GRU's c is its h, which
// thus stays in T, and has a gradient of its own for the path round the products.
#pragma once

#include "cuda/layout.cuh"

namespace cwt::cuda {

template <class T>
class Cells {
 public:
  // What backward needs of a firing.
  struct Saved {
    Quad<T> gates;  // an Elman unit's h
    T c_before;
  };

  struct Firing {
    Saved saved;
    T h;
  };

  CWT_INLINE Cells(const Layout<T>& layout, const BandPlan& band)
      : cell_(layout.cell),
        save_(layout.save),
        units_(band.units),
        d_sums_stride_(padded(layout.sums(band))),
        gates_(layout.reserve + band.gates),
        h_(layout.reserve + band.h),
        c_before_(layout.reserve + band.c_before),
        d_h_(layout.scratch + band.d_h),
        d_sums_{reinterpret_cast<char*>(layout.scratch) + band.d_sums * element_bytes(layout.dtype),
                layout.dtype},
        biases_{
            reinterpret_cast<char*>(layout.scratch) +
                (band.weights + band.input_column + layout.inputs) * element_bytes(layout.dtype),
            layout.dtype},
        biases_stride_(band.width) {}

  // A copy whose branches on the cell and the dtype the compiler can remove.
  template <Cell kCell, Dtype kDtype>
  CWT_DEVICE Cells known_as() const {
    Cells cells = *this;
    cells.cell_ = kCell;
    cells.d_sums_.dtype = cells.biases_.dtype = kDtype;
    return cells;
  }

  CWT_DEVICE bool gated() const { return is_gated(cell_); }
  CWT_DEVICE int64_t at(int64_t row, int unit) const { return row * units_ + unit; }
  CWT_DEVICE T& h(int64_t row, int unit) const { return h_[at(row, unit)]; }
  CWT_DEVICE T& d_h(int64_t row, int unit) const { return d_h_[at(row, unit)]; }

  CWT_DEVICE Quad<T> load(const T* sums, int64_t at) const {
    if (gated()) return reinterpret_cast<const Quad<T>*>(sums)[at];
    return {{sums[at]}};
  }

  // `first` is the offset of a row's first sum.
  CWT_DEVICE void store(const Array<T>& sums, int64_t first, int unit,
                        const Quad<T>& values) const {
    if (gated()) {
      sums.store(first + 4 * unit, values);
    } else {
      sums.store(first + unit, values.at[0]);
    }
  }

  // The bulk product leaves its sums where `record` then puts the gates.
  CWT_DEVICE Quad<T> bulk_sums(int64_t row, int unit) const {
    Quad<T> sums = load(gates_, at(row, unit));
    // The product has this bias too, but zero weights would make NaN of an infinite input.
    if (cell_ == Cell::kGru) sums.at[3] = biases_.load(int64_t{4 * unit + 3} * biases_stride_ + 1);
    return sums;
  }

  // Advances `c`.
  CWT_DEVICE Firing fire(const Quad<T>& sums, T& c) const {
    if (!gated()) return {{}, Elman<Math>::output(cell_, sums.at[0])};
    if (cell_ == Cell::kGru) {
      const T r = Math::sigmoid(sums.at[0]), z = Math::sigmoid(sums.at[1]);
      const T n = Gru<Math>::candidate(r, sums.at[2], sums.at[3]);
      const Saved saved{{{r, z, n, sums.at[3]}}, c};
      c = Gru<Math>::output(z, n, c);
      return {saved, c};
    }
    const Gates<T> gates = Lstm<Math>::activate(as_gates(sums));
    const Saved saved{as_quad(gates), c};
    c = Lstm<Math>::cell(gates, c);
    return {saved, Lstm<Math>::output(gates.o, Lstm<Math>::squash(c))};
  }

  CWT_DEVICE void record(int64_t row, int unit, const Firing& firing) const {
    h(row, unit) = firing.h;
    if (!gated() || !save_) return;
    reinterpret_cast<Quad<T>*>(gates_)[at(row, unit)] = firing.saved.gates;
    c_before_[at(row, unit)] = firing.saved.c_before;
  }

  CWT_DEVICE Saved saved(int64_t row, int unit) const {
    if (!gated()) return {{{h(row, unit)}}, 0};
    return {load(gates_, at(row, unit)), c_before_[at(row, unit)]};
  }

  // Turns `dc` into the previous c's gradient, and saves and returns the gradients of the sums.
  CWT_DEVICE Quad<T> differentiate(int64_t row, int unit, const Saved& saved, T dh, T& dc) const {
    const Quad<T> d_sums = backward(saved, dh, dc);
    store(d_sums_, row * d_sums_stride_, unit, d_sums);
    return d_sums;
  }

 private:
  Cell cell_;
  bool save_;
  int units_, d_sums_stride_;
  T *gates_, *h_, *c_before_, *d_h_;
  Array<T> d_sums_, biases_;  // the latter are two columns of the packed weights
  int biases_stride_;

  CWT_DEVICE Quad<T> backward(const Saved& saved, T dh, T& dc) const {
    if (!gated()) return {{Elman<Math>::backward(cell_, saved.gates.at[0], dh)}};
    if (cell_ == Cell::kLstm) {
      return as_quad(Lstm<Math>::backward(as_gates(saved.gates), saved.c_before, dh, dc));
    }
    const auto [r, z, n, n_from_h] = saved.gates.at;
    const T h = Gru<Math>::output(z, n, saved.c_before);
    const GruGates<T> d = Gru<Math>::backward(GruGates<T>{r, z, n}, n_from_h, h, dh + dc);
    dc = (dh + dc) * z;
    return {{d.r, d.z, d.n, Gru<Math>::backward_to_h(d, r).n}};
  }

  static CWT_DEVICE Quad<T> as_quad(const Gates<T>& g) { return {{g.i, g.f, g.g, g.o}}; }
  static CWT_DEVICE Gates<T> as_gates(const Quad<T>& q) {
    return {q.at[0], q.at[1], q.at[2], q.at[3]};
  }
};

// What a unit of a batch row carries into and out of a pass, besides h.
template <class T>
class Carry {
 public:
  CWT_DEVICE Carry(const Layout<T>& layout, const BandPlan& band, int64_t row, int unit)
      : first_(layout.scratch + (band.carry + row * band.units + unit)),
        last_(first_ + layout.batch * band.units) {}

  CWT_DEVICE T& first_c() const { return *first_; }
  CWT_DEVICE T& last_c() const { return *last_; }
  CWT_DEVICE T& d_c() const { return *first_; }

 private:
  T *first_, *last_;
};

}  // namespace cwt::cuda
