#include "device/launch.cuh"
#include "device/warp.cuh"
#include "routing/gate_rows.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = Scratch::kWarpsPerBlock * kWarpSize;

// Part of a warp, or all of it. The teams of a warp synchronise as one, so they must all take the same path.
template <int Size>
struct Lanes {
  static constexpr int kSize = Size;
  static constexpr bool kHoldsRow = Size < kWarpSize;
  static constexpr int kHeld = kHoldsRow ? 16 : 8;
  static constexpr int kPerBlock = kThreads / Size;

  int lane;

  __device__ Lanes() : lane(static_cast<int>(threadIdx.x % Size)) {}

  static __device__ __forceinline__ Key max(Key value) {
    if (Size == kWarpSize) return __reduce_max_sync(kWholeWarp, value);
    return LaneGroup<Size>{}.reduce(value, [](Key a, Key b) { return ::max(a, b); });
  }
  static __device__ __forceinline__ int min(int value) {
    if (Size == kWarpSize) return __reduce_min_sync(kWholeWarp, value);
    return LaneGroup<Size>{}.reduce(value, [](int a, int b) { return ::min(a, b); });
  }
  static __device__ __forceinline__ float sum(float value) { return LaneGroup<Size>{}.sum(value); }
  static __device__ __forceinline__ void sync() { __syncwarp(); }
};

using Warp = Lanes<kWarpSize>;

// A team for each token, with its tables in shared memory. Spare teams repeat the last token, to keep in step.
template <class Team, class Call>
__global__ void __launch_bounds__(kThreads, 8) gate_kernel(const __grid_constant__ Call call) {
  extern __shared__ Key scratch[];  // NOLINT(modernize-avoid-c-arrays)
  const unsigned team = threadIdx.x / Team::kSize;
  const Index token = min((Index{blockIdx.x} * Team::kPerBlock) + team, call.logits.rows - 1);
  route_token(Team{}, call, token, Tables(call.scratch, &scratch[team * call.scratch.words()]));
}

// For tables that shared memory cannot hold. Each warp has its own part of the workspace and takes many tokens.
template <class Call>
__global__ void __launch_bounds__(kThreads) wide_gate_kernel(const __grid_constant__ Call call) {
  const Index warp = (Index{blockIdx.x} * Scratch::kWarpsPerBlock) + (threadIdx.x / kWarpSize);
  const Tables tables(call.scratch, call.scratch.workspace + (warp * call.scratch.words()));
  for (Index token = warp; token < call.logits.rows; token += Index{gridDim.x} * Scratch::kWarpsPerBlock) {
    route_token(Warp{}, call, token, tables);
    __syncwarp();  // The next token overwrites the tables.
  }
}

template <class Team, class Call>
void launch_teams(const Call& call, const Target& target) {
  const auto shared_bytes = static_cast<int>(Team::kPerBlock * call.scratch.words() * sizeof(Key));
  launch<gate_kernel<Team, Call>>(target, {ceil_div(call.logits.rows, Team::kPerBlock), kThreads, shared_bytes},
                                  call);
}

// Much of a token's work is the same for any number of lanes, so the smallest team that holds the row is quickest.
template <class Call>
void route(const Call& call, const Target& target) {
  bool same_path = true;
  if constexpr (std::is_same_v<Call, GateCall>) same_path = !call.mask && !call.fixed_mask;
  const Index lanes = same_path ? ceil_div(call.scratch.experts, Lanes<8>::kHeld) : kWarpSize;
  if (lanes <= 8) {
    launch_teams<Lanes<8>>(call, target);
  } else if (lanes <= 16) {
    launch_teams<Lanes<16>>(call, target);
  } else if (const Index most = call.scratch.workspace_blocks(); most > 0) {
    const Index blocks = ceil_div(call.logits.rows, Warp::kPerBlock);
    launch<wide_gate_kernel<Call>>(target, {std::min({blocks, most, Index{2} * target.device.sm_count}), kThreads},
                                   call);
  } else {
    launch_teams<Warp>(call, target);
  }
}

}  // namespace

const GateKernels kGateCuda{route<TopkCall>, route<GateCall>, route<GateGradientCall>};

}  // namespace warpsmith
