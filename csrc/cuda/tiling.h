// How one block's threads share the recurrent product y = x W of a band, and where W stays.
//
// A worker thread owns a quad of four outputs over one slice of the inputs. Its weights come in
// slots of 4 inputs by 4 outputs: the first in registers, the next in shared memory, and any that
// are left over are read from global memory on every step.
//
// With over 128 quads there is no room for a second slice, and up to half the threads would idle.
// Then the first 128 take two slices, and the remainder is sliced again for a second round.
#pragma once

#include <algorithm>

#include "core/layer_config.h"
#include "cuda/device.h"

namespace cwt::cuda {

enum class Pass { kForward, kBackward };

CWT_INLINE constexpr bool is_gated(Cell cell) { return cell == Cell::kLstm || cell == Cell::kGru; }

// A GRU has four sums too, since what the input and h add to its candidate stay apart.
CWT_INLINE constexpr int sums_per_unit(Cell cell) { return is_gated(cell) ? 4 : 1; }

// A block has a thread for each unit. Wider bands are stepped from the host.
constexpr int kMaxBlockUnits = kMaxThreads;

// The compiled numbers of register slots. 12 are 192 of a thread's 255 registers in float; double
// has only the smallest. Every slot costs time, even one of zeros.
constexpr int kFewSlots = 4, kSomeSlots = 8, kManySlots = 12;

// Bounds on the number of slices, from the size of a slice and of a block. The second is for the
// forward pass of a gated cell, which has four times as many outputs.
CWT_INLINE constexpr int max_slices(int register_slots) {
  return register_slots == kFewSlots ? 16 : register_slots == kSomeSlots ? 11 : 9;
}
constexpr int kMaxGateSlices = 4, kMaxRemainderSlices = 2 * kMaxGateSlices;

struct Tiling {
  // Eight neighbouring threads' quads are kept adjacent: 128 bytes of floats, which is a cache line
  // and touches each bank once. It also gives a thread's next quad a constant offset.
  static constexpr int kLine = 8;

  struct Round {
    int first_quad = 0, quads = 0, slices = 0, slots = 0;

    CWT_INLINE int workers() const { return quads * slices; }
    CWT_INLINE int quad(int worker) const { return first_quad + worker % quads; }
    CWT_INLINE int slice(int worker) const { return worker / quads; }
  };

  int rows = 0;  // of the batch, in each block
  Round main, remainder;
  int workers = 0, slots = 0, register_slots = 0, shared_slots = 0;  // over both rounds
  // Shared memory, in quads: for each row its inputs and then its partial sums, then weights.
  // The partial sums are padded with zeros to the bound on the slices.
  int partials_start = 0, padded_slices = 0, row_quads = 0, weights_start = 0, slot_quads = 0;

  Tiling() = default;

  Tiling(const LayerConfig& config, int units, Pass pass, int scalar_bytes, int64_t sequences,
         const Device& device) {
    const int sums = sums_per_unit(config.cell) * units;
    const int input_quads = ceil_div(pass == Pass::kForward ? units : sums, 4);
    const int quads = ceil_div(pass == Pass::kForward ? sums : units, 4);
    const int left_over = quads - kMaxThreads / 2;
    // From here on, two rounds would be as long as one.
    if (left_over > 0 && left_over <= kMaxThreads / 3) {
      const int slices = std::min(kMaxThreads / left_over, kMaxRemainderSlices);
      remainder = {quads - left_over, left_over, slices, ceil_div(input_quads, slices)};
    }
    main.quads = quads - remainder.quads;
    const int needed = ceil_div(input_quads, kMaxThreads / main.quads);
    const bool single = scalar_bytes == sizeof(float);
    register_slots = needed <= kFewSlots || !single ? kFewSlots
                     : needed <= kSomeSlots         ? kSomeSlots
                                                    : kManySlots;
    main.slots = std::max(needed, register_slots);
    main.slices = ceil_div(input_quads, main.slots);
    workers = main.workers();
    slots = main.slots + remainder.slots;

    // A second row shares the weights and the barriers, which pays once blocks have to queue.
    const int resident =
        register_slots == kFewSlots ? 2 * kMaxThreads / round_up(workers, kWarp) : 1;
    const bool crowded = sequences > int64_t{device.processors} * resident;
    rows = single && crowded && 2 * units <= kMaxThreads ? 2 : 1;

    const bool gate_outputs = pass == Pass::kForward && is_gated(config.cell);
    padded_slices = remainder.quads ? kMaxRemainderSlices
                    : gate_outputs  ? kMaxGateSlices
                                    : max_slices(register_slots);
    require(main.slices <= padded_slices, "a band of ", units, " units has too many slices");
    partials_start =
        round_up(std::max(main.slices * main.slots, remainder.slices * remainder.slots), kLine);
    row_quads = first_partial(round_up(quads, kLine));
    weights_start = rows * row_quads;
    slot_quads = 4 * round_up(workers, kLine);
    const int room = device.shared_bytes / (4 * scalar_bytes) - weights_start;
    shared_slots = std::clamp(room / slot_quads, 0, slots - register_slots);
  }

  bool on_chip() const { return register_slots + shared_slots == slots; }
  int threads(int units) const { return round_up(std::max(workers, rows * units), kWarp); }
  int shared_quads() const { return weights_start + shared_slots * slot_quads; }

  // Where in a row a quad of outputs has its first slice. The others follow a line apart.
  CWT_INLINE int first_partial(int quad) const {
    return partials_start + quad / kLine * kLine * padded_slices + quad % kLine;
  }

  // Where a worker has the weights of a slot's first input. The others follow a line apart.
  CWT_INLINE int first_weight(int slot, int worker) const {
    return slot * slot_quads + worker / kLine * kLine * 4 + worker % kLine;
  }
};

}  // namespace cwt::cuda
