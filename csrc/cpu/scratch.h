// The working memory of one pass: packed weights, and a part for each team.
#pragma once

#include <cstdint>
#include <memory>

#include "cpu/buffer.h"
#include "cpu/share.h"

namespace cwt::cpu {

template <class T>
class Scratch {
  // Up to this size, packing is quicker than fetching what another core has packed.
  static constexpr int64_t kMostPrivateBytes = 512 << 10;
  static constexpr int64_t kLine = kCacheLine / sizeof(T);

 public:
  const int64_t packers;  // the teams that share one copy of the weights

 private:
  const int64_t private_weights_;
  const std::shared_ptr<const Buffer> frozen_;
  const Buffer shared_weights_, teams_;

 public:
  // Teams divide the whole buffer evenly, so that when it is recycled each finds its part in cache.
  const int64_t spacing;

  // `frozen` may hold weights that are packed already.
  Scratch(int64_t teams, int64_t weights_size, int64_t team_size,
          std::shared_ptr<const Buffer> frozen)
      : packers(weights_size * int64_t{sizeof(T)} > kMostPrivateBytes ? teams : 1),
        private_weights_(packers == 1 ? weights_size : 0),
        frozen_(std::move(frozen)),
        shared_weights_((weights_size - private_weights_) * sizeof(T)),
        teams_(teams * (private_weights_ + team_size) * sizeof(T)),
        spacing(teams_.bytes() / teams / kCacheLine * kLine) {
    shared_weights_.forbid((weights_size - private_weights_) * sizeof(T), shared_weights_.bytes());
    for (int64_t start = 0; start < teams * spacing; start += spacing) {
      teams_.forbid((start + private_weights_ + team_size) * sizeof(T),
                    (start + spacing) * sizeof(T));
    }
  }

  T* weights(int64_t team) const {
    if (frozen_) return frozen_->as<T>();
    return packers == 1 ? teams_.as<T>() + team * spacing : shared_weights_.as<T>();
  }

  T* of_team(int64_t team) const { return teams_.as<T>() + team * spacing + private_weights_; }
};

}  // namespace cwt::cpu
