// The runtime of a build without nvcc. It shows no GPU, so device_info() refuses before the rest is reached.

#include "core/base.hpp"
#include "core/device.hpp"
#include "warpsmith/backend.hpp"

namespace warpsmith {

bool built_with_cuda() { return false; }

namespace gpu {

int device_count() { return 0; }

DeviceInfo probe(int /*index*/) { fail(ErrorKind::kDevice, "this build has no CUDA"); }

int exchange_device(int /*index*/) noexcept { return -1; }

void copy_to_host(void* /*host*/, const void* /*source*/, std::size_t /*bytes*/, void* /*stream*/) {
  fail(ErrorKind::kDevice, "this build has no CUDA");
}

}  // namespace gpu
}  // namespace warpsmith
