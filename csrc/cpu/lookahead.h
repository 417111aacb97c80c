// Memory that will soon be needed. The products fetch it, a cache line for each turn of their
// inner loop, so that waiting for memory hides behind arithmetic.
#pragma once

#include <cstdint>
#include <vector>

#include "core/portable.h"
#include "cpu/share.h"

namespace cwt::cpu {

struct Lines {
  const char* first = nullptr;
  int64_t count = 0;

  template <class T>
  static Lines of(const T* start, int64_t elements) {
    return {reinterpret_cast<const char*>(start), ceil_div(elements * sizeof(T), kCacheLine)};
  }

  // Into L2.
  CWT_INLINE void prefetch(int64_t line) const {
    __builtin_prefetch(first + line * kCacheLine, 0, 2);
  }

  Lines take(int64_t most) {
    const Lines taken{first, std::min(most, count)};
    first += taken.count * kCacheLine;
    count -= taken.count;
    return taken;
  }
};

// A queue of lines, in the order of need.
class Lookahead {
 public:
  // Whatever is added beyond `capacity` is dropped.
  explicit Lookahead(int64_t capacity) { queue_.reserve(capacity); }

  void clear() {
    queue_.clear();
    next_ = 0;
  }

  void add(Lines lines) {
    if (!lines.first || lines.count <= 0) return;
    if (!queue_.empty() && queue_.back().first + queue_.back().count * kCacheLine == lines.first) {
      queue_.back().count += lines.count;
    } else if (queue_.size() < queue_.capacity()) {
      queue_.push_back(lines);
    }
  }

  // In place of the last lines that were put first.
  void put_first(Lines lines) { first_ = lines; }

  Lines take(int64_t most) {
    if (first_.count > 0) return first_.take(most);
    if (next_ == queue_.size()) return {};
    const Lines taken = queue_[next_].take(most);
    next_ += queue_[next_].count == 0;
    return taken;
  }

 private:
  Lines first_;
  std::vector<Lines> queue_;
  size_t next_ = 0;
};

}  // namespace cwt::cpu
