// Frozen weights, which never change, and so are packed once.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/precision.h"

namespace cwt::cpu {

// The packed weights of the layers of one stack. Their order depends a little on the call, so a
// few packings of each are kept. Any threads may use it at once.
class PackedWeights {
 public:
  struct Key {
    std::array<const void*, 4> parameters;
    const void* instruction_set;
    int64_t members;
    bool reads_state;  // whether a given state brings terms to life
    bool crossed, wide_panels;
    int64_t size;

    bool operator==(const Key&) const = default;
  };

  const Precision precision;

  explicit PackedWeights(const std::string& precision);

  std::shared_ptr<const Buffer> find(const Key& key) const;
  void keep(const Key& key, std::shared_ptr<const Buffer> buffer);

 private:
  mutable std::mutex lock_;
  std::vector<std::pair<Key, std::shared_ptr<const Buffer>>> packings_;  // oldest first
};

}  // namespace cwt::cpu
