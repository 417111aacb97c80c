// Memory that is recycled between calls. malloc gives large blocks back to the system, and faulting
// them in again can take as long as the layer itself.
#pragma once

#include <cstdint>

namespace cwt::cpu {

// Aligned to a cache line, and not initialised.
class Buffer {
 public:
  // Working memory takes whole huge pages. What the caller may keep takes little more than it
  // needs.
  enum class Use { kWorking, kKept };

  explicit Buffer(int64_t bytes, Use use = Use::kWorking);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  // At least as many as were asked for.
  int64_t bytes() const { return bytes_; }

  // Makes a use of these bytes an error under AddressSanitizer.
  void forbid(int64_t begin, int64_t end) const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace cwt::cpu
