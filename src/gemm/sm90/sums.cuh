#pragma once

// What happens to a warp's sums before they are rounded. The tile's row is the warp's first.

#include "device/cache_hints.cuh"
#include "device/quad.cuh"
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

/// Before the tile is multiplied. Two lanes share a row of 16-bit elements.
template <int Columns>
__device__ __forceinline__ void prefetch_residual(const GemmCall& call, const Tile& tile) {
  const int row = tile.row + (lane_index() / 2);
  if (!call.residual || row >= tile.live) return;
#pragma unroll 1
  for (int column = lane_index() % 2 * 16; column < Columns; column += 32) {
    const auto [first, left] = call.source(tile.column + column);
    if (left > 0) prefetch_to_l2(call.residual.at<const std::uint16_t>(tile.start + row, first));
  }
}

/// The tensor cores wait for this, so a row's loads are wide and all start before the first is used.
template <class T, std::size_t Count>
__device__ __forceinline__ void add_residual(const GemmCall& call, WarpSums<Count>& sums, const Tile& tile) {
  if (!call.residual) return;
  constexpr int kLoads = int{Count} / 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.row + (8 * half) + (lane_index() / 4);
    const T* const values = call.residual.at<const T>(tile.start + row, 0);
    cuda::std::array<uint4, kLoads> runs{};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto [first, left] = call.source(tile.column + (i / 2 * kPanel));
      const int column = (i % 2 * 32) + (lane_index() % 4 * 8);
      if (row < tile.live && column < left)
        runs[i] = __ldcs(reinterpret_cast<const uint4*>(values + first + column));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      Words<4> pairs{runs[i].x, runs[i].y, runs[i].z, runs[i].w};
      transpose_in_quad(pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack<T>(pairs[j]);
        sums[(16 * i) + (4 * j) + (2 * half)] += pair.x;
        sums[(16 * i) + (4 * j) + (2 * half) + 1] += pair.y;
      }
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
