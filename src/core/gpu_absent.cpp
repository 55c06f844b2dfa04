// The runtime of a build without nvcc. It shows no GPU, so device_info() refuses before the rest is reached.

#include "core/base.hpp"
#include "core/device.hpp"
#include "warpsmith/backend.hpp"

namespace warpsmith {

bool built_with_cuda() { return false; }

std::string why_no_gpu() {
  return "this build has the cpu backend alone; build warpsmith again on this machine, with WARPSMITH_CUDA on";
}

namespace gpu {

int device_count() { return 0; }

DeviceInfo probe(int /*index*/) { fail(ErrorKind::kDevice, "this build has no CUDA"); }

void* current_context() { return nullptr; }

void set_context(void* /*context*/) noexcept {}

int current_device() { fail(ErrorKind::kDevice, "this build has no CUDA"); }

void set_device(int /*index*/) { fail(ErrorKind::kDevice, "this build has no CUDA"); }

void copy_to_host(void* /*host*/, const void* /*source*/, std::size_t /*bytes*/, void* /*stream*/) {
  fail(ErrorKind::kDevice, "this build has no CUDA");
}

}  // namespace gpu
}  // namespace warpsmith
