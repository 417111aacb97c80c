// A block's recurrent product, with its weights where the Tiling puts them.
#pragma once

#include "cuda/scalars.cuh"
#include "cuda/tiling.h"

namespace cwt::cuda {

template <class T, int kSlots, int kRows>
class Recurrence {
 public:
  // Every thread of the block calls this. It leaves the inputs zero.
  CWT_DEVICE Recurrence(const Tiling& tiling, const T* tiles)
      : tiling_(tiling),
        tiles_(reinterpret_cast<const Quad<T>*>(tiles)),
        first_input_(first_input(tiling.main)),
        partial_(partial(tiling.main)) {
    for (int i = threadIdx.x; i < tiling.weights_start; i += blockDim.x) shared()[i] = {};
    if (working()) {
#pragma unroll 2
      for (int slot = 0; slot < tiling.shared_slots; ++slot) {
        const Slot weights = read(tiles_, kSlots + slot);
        Quad<T>* own = shared() + tiling.weights_start + tiling.first_weight(slot, threadIdx.x);
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i * kLine] = weights.of_input[i];
      }
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const Slot weights = read(tiles_, slot);
        // Adding to zero ends the wait for these loads here. Otherwise that wait lands in the time
        // loop, where it shares a scoreboard with the next firing's loads and stalls on them too.
#pragma unroll
        for (int i = 0; i < 4; ++i) held_[slot].of_input[i].add(weights.of_input[i]);
      }
    }
    __syncthreads();
  }

  CWT_DEVICE T* input(int row, int column) const {
    return static_cast<T*>(shared_memory()) + (4 * row * tiling_.row_quads + column);
  }

  // The first slice's part of an output.
  CWT_DEVICE const T* output(int row, int column) const {
    return input(row, 4 * tiling_.first_partial(column / 4) + column % 4);
  }

  // Every thread of the block calls this.
  CWT_DEVICE void multiply() const {
    __syncthreads();
    if (working()) multiply_slice();
    __syncthreads();
  }

  // These two add up the slices of an `output`. Fixed trip counts put all the loads in flight.
  CWT_DEVICE T sum(const T* output) const {
    Quad<T> totals = {};
#pragma unroll
    for (int slice = 0; slice < max_slices(kSlots); ++slice) {
      const T part = output[slice * 4 * kLine];
      totals.at[slice % 4] = slice < 4 ? part : totals.at[slice % 4] + part;
    }
    return totals.sum();
  }

  CWT_DEVICE void add_gate_sums(const T* output, Quad<T>& totals) const {
    const auto add_from = [&](int first) {
#pragma unroll
      for (int slice = first; slice < first + kMaxGateSlices; ++slice) {
        const Quad<T> part = reinterpret_cast<const Quad<T>*>(output)[slice * kLine];
        totals.add(part);
      }
    };
    add_from(0);
    if (has_remainder()) add_from(kMaxGateSlices);
  }

 private:
  struct Slot {
    Quad<T> of_input[4];
  };
  static constexpr int kLine = Tiling::kLine;
  static constexpr bool kOverflows = kSlots == kManySlots || sizeof(T) > sizeof(float);

  const Tiling& tiling_;
  const Quad<T>* const tiles_;
  const int first_input_, partial_;
  Slot held_[kSlots] = {};

  static CWT_DEVICE Quad<T>* shared() { return static_cast<Quad<T>*>(shared_memory()); }
  CWT_DEVICE bool working() const { return static_cast<int>(threadIdx.x) < tiling_.workers; }

  CWT_DEVICE Slot read(const Quad<T>* weights, int slot) const {
    const Quad<T>* own = weights + tiling_.first_weight(slot, threadIdx.x);
    return {{own[0], own[kLine], own[2 * kLine], own[3 * kLine]}};
  }

  CWT_DEVICE bool has_remainder() const {
    return kOverflows && kRows == 1 && tiling_.remainder.quads > 0;
  }

  static CWT_DEVICE int first_input(const Tiling::Round& round) {
    return round.slice(threadIdx.x) * round.slots;
  }

  CWT_DEVICE int partial(const Tiling::Round& round) const {
    return tiling_.first_partial(round.quad(threadIdx.x)) + round.slice(threadIdx.x) * kLine;
  }

  CWT_DEVICE void accumulate(const Slot& weights, int input, Quad<T> (&sums)[kRows]) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Quad<T> values = shared()[row * tiling_.row_quads + input];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[row].add(weights.of_input[i], values.at[i]);
    }
  }

  // Slots that are not in registers. Slot zero would read `first_input`.
  CWT_DEVICE void accumulate(int slot, int end, int first_input, Quad<T> (&sums)[kRows]) const {
#pragma unroll 1
    for (; slot < end && slot < kSlots + tiling_.shared_slots; ++slot) {
      accumulate(read(shared() + tiling_.weights_start, slot - kSlots), first_input + slot, sums);
    }
#pragma unroll 1
    for (; slot < end; ++slot) accumulate(read(tiles_, slot), first_input + slot, sums);
  }

  CWT_DEVICE void multiply_slice() const {
    Quad<T> sums[kRows] = {};
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) accumulate(held_[slot], first_input_ + slot, sums);
    if constexpr (kOverflows) accumulate(kSlots, tiling_.main.slots, first_input_, sums);
#pragma unroll
    for (int row = 0; row < kRows; ++row) shared()[row * tiling_.row_quads + partial_] = sums[row];

    const Tiling::Round& remainder = tiling_.remainder;
    if (has_remainder() && static_cast<int>(threadIdx.x) < remainder.workers()) {
      const int begin = tiling_.main.slots;
      sums[0] = {};
      accumulate(begin, tiling_.slots, first_input(remainder) - begin, sums);
      shared()[partial(remainder)] = sums[0];
    }
  }
};

}  // namespace cwt::cuda
