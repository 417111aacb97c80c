// The GPU and stream that a pass runs on, and checked launches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/portable.h"

namespace cwt::cuda {

// A block of this size can give each thread all 255 registers.
constexpr int kMaxThreads = 256;
constexpr int kWarp = 32;
constexpr int kPortableClusterBlocks = 8, kMaxClusterBlocks = 16;

template <class Integer>
CWT_INLINE Integer ceil_div(Integer count, int size) {
  return (count + size - 1) / size;
}

template <class Integer>
CWT_INLINE Integer round_up(Integer count, int size) {
  return ceil_div(count, size) * size;
}

CWT_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

struct Device {
  int index;
  int processors = 0;
  int shared_bytes = 0;     // that one block can opt in to
  int architecture = 0;     // that the loaded kernels were compiled for, such as 80
  int largest_cluster = 1;  // blocks

  // Throws if the device cannot run this build's kernels.
  explicit Device(int index);
};

struct Launch {
  dim3 grid;
  int threads = kMaxThreads;
  size_t shared_bytes = 0;
  int cluster = 1;  // blocks
};

// Also lets the kernel have what the launch asks for.
class LaunchConfig : public cudaLaunchConfig_t {
 public:
  template <class Kernel>
  LaunchConfig(Kernel* kernel, const Launch& shape, const Device& device, cudaStream_t on)
      : cudaLaunchConfig_t{} {
    if (shape.shared_bytes > 48 * 1024) {
      // Always the maximum, so that no host thread lowers it under another's launch.
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device.shared_bytes),
            "reserve shared memory");
    }
    if (shape.cluster > kPortableClusterBlocks) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allow large clusters");
    }
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    gridDim = shape.grid;
    blockDim = dim3(shape.threads);
    dynamicSmemBytes = shape.shared_bytes;
    stream = on;
    attrs = &cluster_;
    numAttrs = shape.cluster > 1;
  }

  LaunchConfig(const LaunchConfig&) = delete;

 private:
  cudaLaunchAttribute cluster_ = {};
};

// The caller restores the current device afterwards, through torch.
class Stream {
 public:
  const Device& device;

  Stream(const Device& device, uintptr_t handle)
      : device(device), stream_(reinterpret_cast<cudaStream_t>(handle)) {
    check(cudaSetDevice(device.index), "select the device");
  }

  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), const Launch& shape,
              const Arguments&... arguments) const {
    static_assert((sizeof(Arguments) + ...) <= 4000, "a kernel takes at most 4 KB of arguments");
    const LaunchConfig config(kernel, shape, device, stream_);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

 private:
  cudaStream_t stream_;
};

#ifdef __CUDACC__  // the tests' host emulation has its own
__device__ __forceinline__ void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}
#endif

}  // namespace cwt::cuda
