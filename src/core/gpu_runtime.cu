#include <map>
#include <mutex>
#include <string>

#include "core/cuda_error.cuh"
#include "core/device.hpp"
#include "warpsmith/backend.hpp"

namespace warpsmith {
namespace {

// Never launched: the occupancy queries need a kernel to ask about.
__global__ void probe_kernel() {}

std::string_view lasting_name(int index, const char* name) {
  static std::mutex mutex;
  static std::map<int, std::string> names;
  const std::scoped_lock lock(mutex);
  return names.try_emplace(index, name).first->second;
}

void probe_clusters(DeviceInfo& info, int block_shared_bytes) {
  cudaFuncAttributes built{};
  check_cuda(cudaFuncGetAttributes(&built, probe_kernel), "load the kernels");
  if (built.ptxVersion < 90) return;
  check_cuda(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, block_shared_bytes),
             "raise a kernel's shared memory");
  check_cuda(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
             "allow large clusters");
  unsigned size = 2;
  for (int& capacity : info.cluster_capacity) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{.gridDim = dim3(size),
                                    .blockDim = dim3(128),
                                    .dynamicSmemBytes = static_cast<std::size_t>(block_shared_bytes),
                                    .attrs = &cluster,
                                    .numAttrs = 1};
    if (cudaOccupancyMaxActiveClusters(&capacity, probe_kernel, &config) != cudaSuccess) {
      static_cast<void>(cudaGetLastError());  // A partitioned card may refuse the larger sizes.
      capacity = 0;
    }
    size *= 2;
  }
}

}  // namespace

bool built_with_cuda() { return true; }

namespace gpu {

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  return 0;
}

DeviceInfo probe(int index) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "read the device's properties");
  DeviceInfo info{.device = {DeviceType::kCuda, index},
                  .name = lasting_name(index, properties.name),
                  .compute_capability = (properties.major * 10) + properties.minor,
                  .sm_count = properties.multiProcessorCount,
                  .shared_bytes_per_sm = static_cast<int>(properties.sharedMemPerMultiprocessor)};
  if (properties.clusterLaunch != 0) {
    const DeviceGuard guard(info.device);
    probe_clusters(info, static_cast<int>(properties.sharedMemPerBlockOptin));
  }
  return info;
}

int exchange_device(int index) noexcept {
  int previous = -1;
  if (cudaGetDevice(&previous) != cudaSuccess) return -1;
  return previous == index || cudaSetDevice(index) == cudaSuccess ? previous : -1;
}

void copy_to_host(void* host, const void* source, std::size_t bytes, void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  check_cuda(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, queue), "copy to the host");
  check_cuda(cudaStreamSynchronize(queue), "wait for the stream");
}

}  // namespace gpu
}  // namespace warpsmith
