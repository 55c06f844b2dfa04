#include "device/group_reduce.cuh"
#include "device/launch.cuh"
#include "routing/gate_rows.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = Scratch::kWarpsPerBlock * kWarpSize;

struct Warp {
  static constexpr int kSize = kWarpSize;
  int lane;

  static __device__ __forceinline__ Key max(Key value) { return __reduce_max_sync(kWholeWarp, value); }
  static __device__ __forceinline__ int min(int value) { return __reduce_min_sync(kWholeWarp, value); }
  static __device__ __forceinline__ float sum(float value) { return LaneGroup<kWarpSize>{}.sum(value); }
  static __device__ __forceinline__ void sync() { __syncwarp(); }
};

// A warp for each token, with its tables in shared memory.
template <class Call>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ Call call) {
  extern __shared__ Key scratch[];  // NOLINT(modernize-avoid-c-arrays)
  const unsigned warp = threadIdx.x / kWarpSize;
  const Index token = (Index{blockIdx.x} * Scratch::kWarpsPerBlock) + warp;
  if (token >= call.logits.rows) return;
  const Tables tables(call.scratch, &scratch[warp * call.scratch.words()]);
  route_token(Warp{static_cast<int>(threadIdx.x % kWarpSize)}, call, token, tables);
}

// For tables that shared memory cannot hold. Each warp has its own part of the workspace and takes many tokens.
template <class Call>
__global__ void __launch_bounds__(kThreads) wide_gate_kernel(const __grid_constant__ Call call) {
  const Index warp = (Index{blockIdx.x} * Scratch::kWarpsPerBlock) + (threadIdx.x / kWarpSize);
  const Tables tables(call.scratch, call.scratch.workspace + (warp * call.scratch.words()));
  for (Index token = warp; token < call.logits.rows; token += Index{gridDim.x} * Scratch::kWarpsPerBlock) {
    route_token(Warp{static_cast<int>(threadIdx.x % kWarpSize)}, call, token, tables);
    __syncwarp();  // The next token overwrites the tables.
  }
}

template <class Call>
void route(const Call& call, const Target& target) {
  const Index blocks = ceil_div(call.logits.rows, Scratch::kWarpsPerBlock);
  if (const Index most = call.scratch.workspace_blocks(); most > 0) {
    launch<wide_gate_kernel<Call>>(target, {std::min({blocks, most, Index{2} * target.device.sm_count}), kThreads},
                                   call);
  } else {
    const auto shared_bytes = static_cast<int>(Scratch::kWarpsPerBlock * call.scratch.words() * sizeof(Key));
    launch<gate_kernel<Call>>(target, {blocks, kThreads, shared_bytes}, call);
  }
}

}  // namespace

const GateKernels kGateCuda{route<TopkCall>, route<GateCall>, route<GateGradientCall>};

}  // namespace warpsmith
