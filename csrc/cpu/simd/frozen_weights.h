// A frozen layer's weights, packed for a plan when the first call needs them.
#pragma once

#include "cpu/packed_weights.h"
#include "cpu/simd/weights.h"

namespace cwt::cpu::CWT_ISA {

inline std::shared_ptr<const Buffer> pack_frozen(const Plan& plan) {
  const auto buffer = std::make_shared<const Buffer>(plan.to_gates_size * sizeof(float));
  buffer->forbid(plan.to_gates_size * sizeof(float), buffer->bytes());
  float* const weights = buffer->as<float>();
  measure_gains(plan, 1, 0, weights);
  for (const BandPlan& band : plan.bands) {
    for (const Term& term : band.terms) {
      std::vector<float> strip(term.narrow ? term.width * kLanes<float> : 0);
      for (const Slice& slice : band.slices) {
        pack_to_gates(plan, band, term, {slice.columns, 1, 0}, strip.data(), weights);
      }
    }
  }
  return buffer;
}

inline std::shared_ptr<const Buffer> frozen_weights(PackedWeights& packed, const Plan& plan) {
  static char this_instruction_set;
  const LayerConfig& config = plan.problem.config;
  const bool forgets = !keeps_state(config.bands.back().period, config.hold);
  const auto& [input, hidden, input_bias, hidden_bias] = plan.problem.parameters[plan.direction];
  const PackedWeights::Key key{
      {input.data, hidden.data, input_bias.data, hidden_bias.data},
      &this_instruction_set,
      plan.partition.members,
      forgets && plan.problem.h0,
      plan.packing.crossed,
      kWidePanelVectors<Exact<float>> > kPanelVectors && plan.bands[0].wide_panels,
      plan.to_gates_size};
  std::shared_ptr<const Buffer> buffer = packed.find(key);
  if (!buffer) packed.keep(key, buffer = pack_frozen(plan));
  return buffer;
}

}  // namespace cwt::cpu::CWT_ISA
