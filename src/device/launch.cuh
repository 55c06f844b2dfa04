#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <limits>

#include "core/cuda_error.cuh"
#include "core/target.hpp"

namespace warpsmith {

struct LaunchShape {
  Index blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
  bool overlaps = false;  ///< It may start before the stream's last kernel ends, and waits for that itself.
};

/// How many blocks with this much shared memory a persistent grid has: two for each SM if they fit.
inline Index resident_blocks(const DeviceInfo& device, int shared_bytes) {
  return Index{device.sm_count} * (device.shared_bytes_per_sm > 2 * shared_bytes ? 2 : 1);
}

/// Lets a kernel take all of a block's shared memory and any cluster size, once for each device.
template <auto Kernel>
void lift_limits(const DeviceInfo& device) {
  static std::atomic<std::uint64_t> lifted = 0;
  const std::uint64_t bit = device.device.index < 64 ? std::uint64_t{1} << device.device.index : 0;
  if ((lifted.load(std::memory_order_acquire) & bit) != 0) return;
  int limit = 0;
  cudaFuncAttributes built{};
  check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.device.index),
             "read the shared memory limit");
  check_cuda(cudaFuncGetAttributes(&built, Kernel), "load a kernel");
  check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limit - static_cast<int>(built.sharedSizeBytes)),
             "raise a kernel's shared memory");
  if (built.ptxVersion >= 90) {
    check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allow large clusters");
  }
  lifted.fetch_or(bit, std::memory_order_release);
}

/// Launches on the target's stream. An empty grid is no launch.
template <auto Kernel, class... Arguments>
void launch(const Target& target, const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int>::max()) {
    fail(ErrorKind::kValue, "a call needs ", shape.blocks, " blocks, more than a grid can have");
  }
  if (shape.shared_bytes > 0 || shape.cluster_size > 1) lift_limits<Kernel>(target.device);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (shape.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  }
  if (shape.overlaps) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(target.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelEx(&config, Kernel, arguments...), "launch a kernel");
}

}  // namespace warpsmith
