#include "device/launch.cuh"
#include "routing/slots.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 128;

template <class Call>
__global__ void __launch_bounds__(kThreads) each_token_kernel(const __grid_constant__ Call call) {
  const Index token = (Index{blockIdx.x} * kThreads) + threadIdx.x;
  if (token < call.in.rows) call(token);
}

template <class Call>
void each_token(const Call& call, const Target& target) {
  launch<each_token_kernel<Call>>(target, {ceil_div(call.in.rows, kThreads), kThreads}, call);
}

}  // namespace

const SlotKernels kSlotsCuda{each_token, each_token, each_token, each_token};

}  // namespace warpsmith
