#include "cpu/packed_weights.h"

#include <algorithm>

#include "core/require.h"

namespace cwt::cpu {
namespace {

constexpr int64_t kMostPackings = 8;  // of one direction of one layer

Precision parse_precision(const std::string& name) {
  if (name == "float32") return Precision::kFloat32;
  if (name == "bfloat16") return Precision::kBfloat16;
  if (name == "int8") return Precision::kInt8;
  refuse("unknown precision '", name, "'");
}

}  // namespace

PackedWeights::PackedWeights(const std::string& precision)
    : precision(parse_precision(precision)) {}

std::shared_ptr<const Buffer> PackedWeights::find(const Key& key) const {
  const std::lock_guard locked(lock_);
  for (const auto& [own, buffer] : packings_) {
    if (own == key) return buffer;
  }
  return nullptr;
}

void PackedWeights::keep(const Key& key, std::shared_ptr<const Buffer> buffer) {
  const std::lock_guard locked(lock_);
  const auto same_weights = [&](const auto& kept) {
    return kept.first.parameters == key.parameters;
  };
  if (std::count_if(packings_.begin(), packings_.end(), same_weights) == kMostPackings) {
    packings_.erase(std::find_if(packings_.begin(), packings_.end(), same_weights));
  }
  packings_.emplace_back(key, std::move(buffer));
}

}  // namespace cwt::cpu
