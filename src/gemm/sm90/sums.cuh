#pragma once

// What happens to a warp's sums before they are rounded. The tile's row is the warp's first.

#include "gemm/sm90/piece.cuh"

namespace warpsmith::sm90 {

template <std::size_t Count>
using WarpSums = cuda::std::array<float, Count>;

template <std::size_t Count>
__device__ __forceinline__ void apply_alpha(const GemmCall& call, WarpSums<Count>& sums, const Tile& tile) {
  if (!call.alpha || tile.row >= tile.live) return;
  const float alpha = call.alpha.of(tile.group);
#pragma unroll
  for (float& sum : sums) sum *= alpha;
}

template <class T, std::size_t Count>
__device__ __forceinline__ void add_bias(const GemmCall& call, WarpSums<Count>& sums, const Tile& tile) {
  if (!call.bias || tile.row >= tile.live) return;
#pragma unroll
  for (int panel = 0; panel < 2 * int{Count} / kPanel; ++panel) {
    const auto [first, left] = call.source(tile.column + (panel * kPanel));
    using Pair = std::conditional_t<sizeof(T) == 4, float2, std::uint32_t>;
    const auto* pairs = reinterpret_cast<const Pair*>(call.bias.at<const T>(tile.group, first));
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      const int column = (8 * run) + (sizeof(T) == 4 ? lane_index() % 4 * 2 : 0);
      const float2 bias = unpack<T>(column < left ? __ldg(&pairs[(4 * run) + (lane_index() % 4)]) : Pair{});
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[(32 * panel) + (4 * run) + i] += i % 2 == 0 ? bias.x : bias.y;
    }
  }
}

/// Selects, since zero times a NaN weight would not be zero.
template <std::size_t Count>
__device__ __forceinline__ void fill_dead_rows(WarpSums<Count>& sums, const Tile& tile) {
  if (tile.row + kWarpRows <= tile.live || tile.live >= tile.extent) return;
  const float dead = tile.poisoned ? NAN : 0.0F;
  const int row = tile.row + (lane_index() / 4);
#pragma unroll
  for (int i = 0; i < int{Count}; ++i) sums[i] = row + (i / 2 % 2 * 8) < tile.live ? sums[i] : dead;
}

}  // namespace warpsmith::sm90
