#include "adapter/adapter.hpp"
#include "device/for_each.cuh"
#ifdef WARPSMITH_WITH_CUTLASS
#include "adapter/dropped_tiles.cuh"
#endif

namespace warpsmith::adapter {
namespace {

void multiply(const DroppedCall& call, const Target& target) {
#ifdef WARPSMITH_WITH_CUTLASS
  if (suits_tiles(call)) {
    return (call.wide.dtype == DType::kBFloat16 ? launch_tiles<BFloat16> : launch_tiles<Float16>)(call, target);
  }
#endif
  launch_pass(call, target);
}

}  // namespace

const Kernels kCuda{launch_pass, launch_pass, multiply};

}  // namespace warpsmith::adapter
