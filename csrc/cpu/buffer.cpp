#include "cpu/buffer.h"

#include <sys/mman.h>

#include <mutex>
#include <new>

#include "cpu/share.h"

// Tells AddressSanitizer where each buffer ends.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes)
#endif

namespace cwt::cpu {
namespace {

constexpr int64_t kSmallestUnit = 64 << 10;  // a multiple of any page size
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kMostIdleBytes = 256 << 20;
constexpr int kMostIdle = 32;

struct Mapping {
  void* data;
  int64_t bytes;
};

// Oldest first. Nobody waits for the lock, so a fork while it is held cannot hang the child.
std::mutex idle_lock;
Mapping idle[kMostIdle];
int idle_count = 0;
int64_t idle_bytes = 0;

Mapping remove_idle(int index) {
  const Mapping mapping = idle[index];
  std::copy(idle + index + 1, idle + idle_count--, idle + index);
  idle_bytes -= mapping.bytes;
  return mapping;
}

// Takes the newest that fits without much waste, since it is the likeliest to be in cache.
Mapping reuse(int64_t bytes, int64_t waste) {
  const std::unique_lock lock(idle_lock, std::try_to_lock);
  if (!lock) return {};
  for (int index = idle_count - 1; index >= 0; --index) {
    if (idle[index].bytes >= bytes && idle[index].bytes <= bytes + waste) return remove_idle(index);
  }
  return {};
}

void unmap_oldest() {
  const Mapping oldest = remove_idle(0);
  munmap(oldest.data, oldest.bytes);
}

void unmap_idle() {
  const std::unique_lock lock(idle_lock, std::try_to_lock);
  while (lock && idle_count > 0) unmap_oldest();
}

void retire(Mapping mapping) {
  const std::unique_lock lock(idle_lock, std::try_to_lock);
  if (!lock || mapping.bytes > kMostIdleBytes) {
    munmap(mapping.data, mapping.bytes);
    return;
  }
  while (idle_count == kMostIdle || idle_bytes + mapping.bytes > kMostIdleBytes) unmap_oldest();
  idle[idle_count++] = mapping;
  idle_bytes += mapping.bytes;
}

// Huge pages fault 512 times less often, and keep a panel of weights from colliding in L2.
Mapping map(int64_t bytes) {
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kSmallestUnit;
  void* const data =
      mmap(nullptr, bytes + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {};
  char* const start = static_cast<char*>(data);
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % alignment;
  if (skipped > 0) munmap(start, skipped);
  munmap(start + skipped + bytes, alignment - skipped);
#ifdef MADV_HUGEPAGE
  madvise(start + skipped, bytes, MADV_HUGEPAGE);
#endif
  return {start + skipped, bytes};
}

}  // namespace

Buffer::Buffer(int64_t bytes, Use use) {
  if (bytes == 0) return;
  const bool kept = use == Use::kKept;
  bytes = round_up(bytes, !kept && bytes >= kHugePage / 2 ? kHugePage : kSmallestUnit);
  Mapping mapping = reuse(bytes, bytes / (kept ? 8 : 4));
  if (!mapping.data) mapping = map(bytes);
  if (!mapping.data) {
    unmap_idle();
    mapping = map(bytes);
  }
  if (!mapping.data) throw std::bad_alloc();
  data_ = mapping.data;
  bytes_ = mapping.bytes;
}

Buffer::~Buffer() {
  if (!data_) return;
  ASAN_UNPOISON_MEMORY_REGION(data_, bytes_);
  retire({data_, bytes_});
}

void Buffer::forbid([[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t end) const {
  ASAN_POISON_MEMORY_REGION(as<char>() + begin, end - begin);
}

}  // namespace cwt::cpu
