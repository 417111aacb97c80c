// Stands in for CUDA's header, so that the kernels' own source compiles for the host.
// Launches are held to the limits of a real device.
#pragma once

#include <mutex>
#include <set>

#include "gpu.h"
#include "tensor_cores.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncwarp() emulation::barrier(emulation::sync_warp, __FILE__, __LINE__)
#define __syncthreads() emulation::barrier(emulation::sync_block, __FILE__, __LINE__)
#define __cluster_barrier_arrive() \
  emulation::barrier(emulation::arrive_in_cluster, __FILE__, __LINE__)
#define __cluster_barrier_wait() emulation::barrier(emulation::wait_in_cluster, __FILE__, __LINE__)
#define __cluster_map_shared_rank emulation::map_shared
#define __float_as_uint std::bit_cast<uint32_t>
#define __uint_as_float std::bit_cast<float>

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrClusterLaunch,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed
};
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulation {
inline std::set<std::pair<void*, cudaFuncAttribute>> opted_in;  // to go beyond a usual limit
inline std::mutex one_launch;
}  // namespace emulation

namespace cwt::cuda {
inline void* shared_memory() { return emulation::self->block->shared.data(); }
}  // namespace cwt::cuda

inline const char* cudaGetErrorString(cudaError_t) {
  return emulation::fault ? emulation::fault : "invalid argument";
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulation::Gpu& gpu = emulation::emulated_gpu;
  const int values[] = {gpu.processors, gpu.shared_bytes, gpu.architecture >= 90};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulation::emulated_gpu.architecture;
  return attributes->ptxVersion >= 75 ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  const int allowed[] = {emulation::emulated_gpu.shared_bytes, 1};
  if (value != allowed[attribute]) return cudaErrorInvalidValue;
  emulation::opted_in.emplace(reinterpret_cast<void*>(kernel), attribute);
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveClusters(int* count, Kernel*, const cudaLaunchConfig_t* config) {
  const int blocks = config->attrs->val.clusterDim.x;
  *count = 1;
  return blocks <= emulation::emulated_gpu.largest_cluster ? cudaSuccess : cudaErrorInvalidValue;
}

template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               const Arguments&... arguments) {
  const std::lock_guard held(emulation::one_launch);
  emulation::Gpu& gpu = emulation::emulated_gpu;
  emulation::fault = nullptr;
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  const auto within = [](size_t value, size_t most) { return value >= 1 && value <= most; };
  const auto opted_in = [&](cudaFuncAttribute attribute) {
    return emulation::opted_in.contains({reinterpret_cast<void*>(kernel), attribute});
  };
  const bool large_clusters = opted_in(cudaFuncAttributeNonPortableClusterSizeAllowed);
  const bool much_shared = opted_in(cudaFuncAttributeMaxDynamicSharedMemorySize);
  const unsigned cluster = config->numAttrs ? config->attrs->val.clusterDim.x : 1;
  const bool allowed = within(gridDim.x, 0x7fffffff) && within(gridDim.y, 65535) &&
                       within(blockDim.x, cluster > 1 ? 256 : 512) && blockDim.x % 32 == 0 &&
                       within(cluster, gpu.architecture < 90 ? 1
                                       : large_clusters      ? gpu.largest_cluster
                                                             : 8) &&
                       gridDim.x % cluster == 0 &&
                       config->dynamicSmemBytes <= (much_shared ? gpu.shared_bytes : 48u * 1024) &&
                       reinterpret_cast<long>(config->stream) == gpu.stream;
  if (++gpu.launches == gpu.failing_launch || !allowed) return cudaErrorInvalidValue;
  emulation::run_grid(config->dynamicSmemBytes, cluster, [&] { kernel(arguments...); });
  return emulation::fault ? cudaErrorInvalidValue : cudaSuccess;
}
