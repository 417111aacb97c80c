// The gate maths of one firing of one slice of a band, over the rows of a chunk.
// Lanes past the last unit compute junk in padding that nothing reads as a unit.
#pragma once

#include "core/cell.h"
#include "cpu/reserve.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/rows.h"

namespace cwt::cpu::CWT_ISA {

// In backward, `sums`, `h` and `c` hold gradients.
template <class T>
struct CellRows {
  int64_t rows, units;
  T* sums;
  int64_t sums_stride, own_sums;
  T *h, *c;
  T* h_prev;  // none if it is silent
  int64_t stride;
  T* records;  // none for inference
  int64_t record_stride, field;
  bool has_forget;  // whether there is room for that gate, though it may be dead on this firing
};

// Gate sums and records alike hold one field after another, without padding.
template <bool kRemembers, class T>
CWT_INLINE Gates<Vector<T>> load_gates(const T* from, int64_t field, int64_t count) {
  return {load(from + kInputGate * field, count),
          kRemembers ? load(from + kForgetGate * field, count) : Vector<T>{},
          load(from + kCandidate * field, count), load(from + kOutputGate * field, count)};
}

template <class T>
CWT_INLINE void store_gates(T* to, int64_t field, const Gates<Vector<T>>& gates, bool with_forget,
                            int64_t count) {
  store(to + kInputGate * field, gates.i, count);
  store(to + kCandidate * field, gates.g, count);
  store(to + kOutputGate * field, gates.o, count);
  if (with_forget) store(to + kForgetGate * field, gates.f, count);
}

// Calls visit(sums, offset in h and c, offset in the records, count) for each vector of units.
template <class T, class Visit>
CWT_INLINE void for_each_cell(const CellRows<T>& at, Visit visit) {
  for_each_vector<T>({0, at.rows}, at.units,
                     [&](int64_t row, int64_t unit, int64_t count) CWT_INLINE_LAMBDA {
                       visit(at.sums + row * at.sums_stride + unit, row * at.stride + unit,
                             row * at.record_stride + unit, count);
                     });
}

template <class M, bool kRemembers, bool kSaves, class T>
void lstm_forward(const CellRows<T> at) {
  using Cell = Lstm<M, kRemembers>;
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const auto gates = Cell::activate(load_gates<kRemembers>(sums, at.units, count));
    const Vector<T> c_prev = kRemembers ? load(at.c + state) : Vector<T>{};
    store(at.c + state, Cell::cell(gates, c_prev));
    store(at.h + state, gates.o);
    if constexpr (kSaves) {
      T* saved = at.records + record + at.field;
      store_gates(saved, at.field, gates, kRemembers || at.has_forget, count);
      if (kRemembers || at.has_forget) store(saved + kPreviousCell * at.field, c_prev, count);
    }
  });
  // A loop of its own halves the chains of dependent instructions, so that more of them overlap.
  for_each_cell(at, [&](T*, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const Vector<T> squashed = Cell::squash(load(at.c + state));
    store(at.h + state, Cell::output(load(at.h + state), squashed));
    if constexpr (kSaves) store(at.records + record, squashed, count);
  });
}

// The h that a record stands for.
template <class T>
CWT_INLINE Vector<T> recorded_h(Cell cell, const T* record, int64_t field, int64_t count) {
  if (cell != Cell::kLstm) return load(record, count);
  return Lstm<Math>::output(load(record + field + kOutputGate * field, count), load(record, count));
}

// Backward also restores `outputs`, the h of which `at.h` is the gradient.
template <class T, bool kRemembers>
void lstm_backward(const CellRows<T> at, T* outputs) {
  using Cell = Lstm<Math, kRemembers>;
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const T* saved = at.records + record + at.field;
    const auto gates = load_gates<kRemembers>(saved, at.field, count);
    const Vector<T> squashed = load(at.records + record, count);
    const Vector<T> c_prev =
        kRemembers ? load(saved + kPreviousCell * at.field, count) : Vector<T>{};
    Vector<T> dc = load(at.c + state);
    const auto d_sums = Cell::backward(gates, c_prev, squashed, load(at.h + state), dc);
    store(at.c + state, dc);
    store(outputs + state, Cell::output(gates.o, squashed));
    store_gates(sums, at.units, d_sums, kRemembers || at.has_forget, count);
  });
}

// Stops short of the 1 that ends each row of h.
template <class M, bool kSaves, class T>
void gru_forward(const CellRows<T> at) {
  using Cell = Gru<M>;
  const int64_t r = kResetGate * at.units, z = kUpdateGate * at.units, n = kNewGate * at.units;
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const T* own = sums + at.own_sums;
    const Vector<T> reset = Cell::gate(load(sums + r, count), load(own + r, count));
    const Vector<T> update = Cell::gate(load(sums + z, count), load(own + z, count));
    store(at.c + state, reset);
    store(at.h + state, update, count);
    if constexpr (kSaves) {
      T* saved = at.records + record + at.field;
      store(saved + kResetGate * at.field, reset, count);
      store(saved + kUpdateGate * at.field, update, count);
    }
  });
  // The gates wait in h and c, for the same reason as the LSTM's.
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const Vector<T> from_h = load(sums + at.own_sums + n, count);
    const Vector<T> candidate = Cell::candidate(load(at.c + state), load(sums + n, count), from_h);
    const Vector<T> h = Cell::output(load(at.h + state, count), candidate, load(at.h_prev + state));
    store(at.h + state, h, count);
    if constexpr (kSaves) {
      T* saved = at.records + record + at.field;
      store(at.records + record, h, count);
      store(saved + kNewGate * at.field, candidate, count);
      store(saved + kNewFromH * at.field, from_h, count);
    }
  });
}

template <class T>
void gru_backward(const CellRows<T> at, T* outputs) {
  using Cell = Gru<Math>;
  using V = Vector<T>;
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const auto saved = [&](GruField field) CWT_INLINE_LAMBDA {
      return load(at.records + record + (1 + field) * at.field, count);
    };
    const auto store_sums = [&](T* to, const GruGates<V>& gates) CWT_INLINE_LAMBDA {
      store(to + kResetGate * at.units, gates.r, count);
      store(to + kUpdateGate * at.units, gates.z, count);
      store(to + kNewGate * at.units, gates.n, count);
    };
    const GruGates<V> gates{saved(kResetGate), saved(kUpdateGate), saved(kNewGate)};
    const V h = load(at.records + record, count), dh = load(at.h + state);
    const GruGates<V> d_sums = Cell::backward(gates, saved(kNewFromH), h, dh);
    store_sums(sums, d_sums);
    store_sums(sums + at.own_sums, Cell::backward_to_h(d_sums, gates.r));
    store(at.h_prev + state, load(at.h_prev + state) + dh * gates.z);
    store(outputs + state, h, count);
  });
}

template <class M, class T>
void elman_forward(Cell cell, const CellRows<T> at) {
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const Vector<T> h = Elman<M>::output(cell, load(sums));
    store(at.h + state, h);
    if (at.records) store(at.records + record, h, count);
  });
}

template <class T>
void elman_backward(Cell cell, const CellRows<T> at, T* outputs) {
  for_each_cell(at, [&](T* sums, int64_t state, int64_t record, int64_t count) CWT_INLINE_LAMBDA {
    const Vector<T> h = load(at.records + record, count);
    store(outputs + state, h);
    store(sums, Elman<Math>::backward(cell, h, load(at.h + state)), count);
  });
}

}  // namespace cwt::cpu::CWT_ISA
