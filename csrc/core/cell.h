// The gate maths, once for CPU vectors and CUDA scalars.
// `Math` supplies sigmoid(V), tanh(V) and gate(V value, V sign), which is 0 where sign <= 0
// and value elsewhere, so that a NaN passes.
#pragma once

#include "core/portable.h"

namespace cwt {

enum class Cell { kLstm, kTanh, kRelu, kGru };

// In the order of nn.LSTM's weight rows.
template <class V>
struct Gates {
  V i, f, g, o;
};

// An LSTM unit whose previous c is always zero has a dead forget gate: with kRemembers false,
// f and c_prev are not read, and their gradients are zero.
template <class Math, bool kRemembers = true>
struct Lstm {
  template <class V>
  static CWT_INLINE Gates<V> activate(const Gates<V>& sums) {
    return {Math::sigmoid(sums.i), kRemembers ? Math::sigmoid(sums.f) : V{}, Math::tanh(sums.g),
            Math::sigmoid(sums.o)};
  }

  template <class V>
  static CWT_INLINE V cell(const Gates<V>& gates, V c_prev) {
    return kRemembers ? gates.f * c_prev + gates.i * gates.g : gates.i * gates.g;
  }

  template <class V>
  static CWT_INLINE V squash(V c) {
    return Math::tanh(c);
  }

  template <class V>
  static CWT_INLINE V output(V o, V squashed) {
    return o * squashed;
  }

  // Returns the gradients of the gates' sums, and turns `dc` from c's gradient into c_prev's.
  template <class V>
  static CWT_INLINE Gates<V> backward(const Gates<V>& gates, V c_prev, V dh, V& dc) {
    return backward(gates, c_prev, squash(cell(gates, c_prev)), dh, dc);
  }

  template <class V>
  static CWT_INLINE Gates<V> backward(const Gates<V>& gates, V c_prev, V squashed, V dh, V& dc) {
    const V through_o = dh * gates.o;
    const V total = dc + through_o * (1 - squashed * squashed);
    const V through_i = total * gates.i;
    dc = kRemembers ? total * gates.f : V{};
    return {through_i * gates.g * (1 - gates.i), kRemembers ? dc * c_prev * (1 - gates.f) : V{},
            through_i * (1 - gates.g * gates.g), through_o * squashed * (1 - gates.o)};
  }
};

// In the order of nn.GRU's weight rows.
template <class V>
struct GruGates {
  V r, z, n;
};

// The reset gate scales only what h adds to the candidate, so the sums of the input and of h stay
// apart, each with its own bias.
template <class Math>
struct Gru {
  template <class V>
  static CWT_INLINE V gate(V from_input, V from_h) {
    return Math::sigmoid(from_input + from_h);
  }

  template <class V>
  static CWT_INLINE V candidate(V r, V from_input, V from_h) {
    return Math::tanh(from_input + r * from_h);
  }

  template <class V>
  static CWT_INLINE V output(V z, V n, V h_prev) {
    return n + z * (h_prev - n);
  }

  // Returns the gradients of the input's sums. `n_from_h` is what h added to the candidate.
  template <class V>
  static CWT_INLINE GruGates<V> backward(const GruGates<V>& gates, V n_from_h, V h, V dh) {
    const V through_z = dh * (1 - gates.z);
    const V dn = through_z * (1 - gates.n * gates.n);
    return {dn * n_from_h * gates.r * (1 - gates.r), through_z * (h - gates.n), dn};
  }

  // The gradients of h's sums, from those of the input's.
  template <class V>
  static CWT_INLINE GruGates<V> backward_to_h(const GruGates<V>& d_sums, V r) {
    return {d_sums.r, d_sums.z, d_sums.n * r};
  }
};

// nn.RNN's cells. Their output is all that backward needs.
template <class Math>
struct Elman {
  template <class V>
  static CWT_INLINE V output(Cell cell, V sum) {
    return cell == Cell::kTanh ? Math::tanh(sum) : Math::gate(sum, sum);
  }

  template <class V>
  static CWT_INLINE V backward(Cell cell, V h, V dh) {
    return cell == Cell::kTanh ? dh * (1 - h * h) : Math::gate(dh, h);
  }
};

}  // namespace cwt
