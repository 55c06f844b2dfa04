#pragma once

// The products under dropout on the tensor cores, for 16-bit matrices in aligned runs. Drawing the masks sets
// their speed.
//
// A warp loads tiles of 32 x 32 straight into fragments, a run of 16 bytes to a lane, which is what one draw
// decides. That permutes a tile's columns, but a sum does not mind if both operands have the same order.

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "adapter/dropped.hpp"
#include "device/launch.cuh"
#include "device/packet.cuh"
#include "device/warp.cuh"

namespace warpsmith::adapter {

inline constexpr int kSide = 32;
/// In a block that makes one tile of the result. They share out its sums.
inline constexpr int kSummingWarps = 16;
inline constexpr int kWideWarps = 8;

/// `[o][i]` has row `8 o + lane / 4`, and the two columns from `8 (lane % 4) + 2 i` on.
using Tile = array<Words<4>, 4>;
/// `[o][2 n + j]` has row `8 o + lane / 4` of the left operand, and row `8 n + 2 (lane % 4) + j` of the right one.
using Sums = array<Floats<8>, 4>;

/// The column that a row of a transposed tile holds.
__device__ __forceinline__ int column_in(int row) { return (row % 8 / 2 * 8) + (row / 8 * 2) + (row % 2); }

/// Zeros from `end_row` and `end_column` on. With `PermutesRows`, row r of the tile is the matrix's `column_in(r)`.
template <bool PermutesRows = false>
__device__ __forceinline__ Tile load_tile(const Matrix& matrix, Index first_row, Index end_row, Index first_column,
                                          Index end_column) {
  const Index column = first_column + (lane_index() % 4 * kRun);
  Tile tile{};
#pragma unroll
  for (int o = 0; o < 4; ++o) {
    const int own = (8 * o) + (lane_index() / 4);
    const Index row = first_row + (PermutesRows ? column_in(own) : own);
    if (row >= end_row || column >= end_column) continue;
    const auto* const run = static_cast<const std::uint16_t*>(matrix.data) + (row * matrix.row_stride) + column;
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(run));
    tile[o] = {words.x, words.y, words.z, words.w};
  }
  return tile;
}

/// Its columns are then the rows in their order, 8 to a word.
__device__ __forceinline__ Tile transposed(const Tile& tile) {
  Tile result;
#pragma unroll
  for (int i = 0; i < 16; ++i) cute::SM75_U32x1_MOVM_T::copy(tile[i / 4][i % 4], result[i % 4][i / 4]);
  return result;
}

/// Adds left · rightᵀ.
template <class T>
__device__ __forceinline__ void add_product(Sums& sums, const Tile& left, const Tile& right) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    const int k = step / 8 * 2;
    const int o = step / 4 % 2 * 2;
    const int n = step % 4;
    float* const upper = &sums[o][2 * n];
    float* const lower = &sums[o + 1][2 * n];
    Mma::fma(upper[0], upper[1], lower[0], lower[1], left[o][k], left[o + 1][k], left[o][k + 1], left[o + 1][k + 1],
             right[n][k], right[n][k + 1], upper[0], upper[1], lower[0], lower[1]);
  }
}

__device__ __forceinline__ Words<4> kept_in_tile(const Mask& mask, Index first_row, Index first_column, int o) {
  return mask.kept(first_row + (8 * o) + (lane_index() / 4), (first_column / kRun) + (lane_index() % 4));
}

/// The tiles along an adapter's ranks, for all of a call's adapters.
WS_HOST_DEVICE int rank_tiles(const DroppedCall& call) {
  Index tiles = 0;
  for (int i = 0; i < call.term_count; ++i)
    tiles += ceil_div(call.terms[i].end_rank - call.terms[i].first_rank, kSide);
  return static_cast<int>(tiles);
}

/// The adapter of one of those tiles, from the tile's first rank on.
__device__ __forceinline__ Term term_of_tile(const DroppedCall& call, int tile) {
  for (int i = 0;; ++i) {
    Term term = call.terms[i];
    const auto tiles = static_cast<int>(ceil_div(term.end_rank - term.first_rank, kSide));
    term.first_rank += tile * kSide;
    if (tile < tiles) return term;
    tile -= tiles;
  }
}

/// A block makes some ranks of `thin` for 32 tokens, or of `factor` for 32 columns.
template <class T, bool MakesThin>
__global__ void __launch_bounds__(kSummingWarps* kWarpSize) sum_dropped(const __grid_constant__ DroppedCall call) {
  extern __shared__ float partial_sums[];  // NOLINT(modernize-avoid-c-arrays)
  const Matrix& wide = call.wide;
  const Term term = term_of_tile(call, static_cast<int>(blockIdx.x % rank_tiles(call)));
  const Index own = Index{blockIdx.x / rank_tiles(call)} * kSide;
  const Mask mask(call.state, term, wide.columns);
  const auto load_wide = [&](Index k) {
    return load_tile(wide, MakesThin ? own : k, wide.rows, MakesThin ? k : own, wide.columns);
  };

  Sums sums{};
  Index k = Index{warp_index()} * kSide;
  for (Tile next = load_wide(k); k < (MakesThin ? wide.columns : wide.rows); k += Index{kSummingWarps} * kSide) {
    Tile values = next;
    const Tile weights = MakesThin ? load_tile(call.factor, term.first_rank, term.end_rank, k, wide.columns)
                                   : load_tile(call.thin, k, wide.rows, term.first_rank, term.end_rank);
    next = load_wide(k + (Index{kSummingWarps} * kSide));
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const Words<4> kept = kept_in_tile(mask, MakesThin ? own : k, MakesThin ? k : own, o);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[o][i] &= kept[i];
    }
    add_product<T>(sums, MakesThin ? values : transposed(values), MakesThin ? weights : transposed(weights));
  }

  const auto partial = [&](int warp, int index) -> float& {
    return partial_sums[(((warp * kSide) + index) * kWarpSize) + lane_index()];
  };
#pragma unroll
  for (int i = 0; i < kSide; ++i) partial(warp_index(), i) = sums[i / 8][i % 8];
  __syncthreads();
  for (int i = warp_index(); i < kSide; i += kSummingWarps) {
    float sum = 0;
    for (int warp = 0; warp < kSummingWarps; ++warp) sum += partial(warp, i);
    const int left = (i / 8 * 8) + (lane_index() / 4);
    const int right = (i % 8 / 2 * 8) + (lane_index() % 4 * 2) + (i % 2);
    const Index place = own + (MakesThin ? left : column_in(left));
    const int rank = term.first_rank + (MakesThin ? right : column_in(right));
    if (rank >= term.end_rank || place >= (MakesThin ? wide.rows : wide.columns)) continue;
    (MakesThin ? call.thin : call.factor)
        .set_number(MakesThin ? place : rank, MakesThin ? rank : place, sum * term.scale);
  }
}

/// A warp makes a tile of `wide`. With the factor's ranks in the order of a tile's columns, a lane gets whole runs.
template <class T>
__global__ void __launch_bounds__(kWideWarps* kWarpSize) spread_dropped(const __grid_constant__ DroppedCall call) {
  const Matrix& wide = call.wide;
  const Index tile = (Index{blockIdx.x} * kWideWarps) + warp_index();
  const Index row = tile / ceil_div(wide.columns, kSide) * kSide;
  const Index column = tile % ceil_div(wide.columns, kSide) * kSide;
  Sums total{};
  for (int index = 0; index < call.term_count; ++index) {
    const Term& term = call.terms[index];
    Sums sums{};
    for (int rank = term.first_rank; rank < term.end_rank; rank += kSide) {
      add_product<T>(sums, load_tile(call.thin, row, wide.rows, rank, term.end_rank),
                     transposed(load_tile<true>(call.factor, rank, term.end_rank, column, wide.columns)));
    }
    const Mask mask(call.state, term, wide.columns);
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const Words<4> kept = kept_in_tile(mask, row, column, o);
#pragma unroll
      for (int i = 0; i < kRun; ++i) total[o][i] += Mask::apply(kept, i, sums[o][i] * term.scale);
    }
  }
#pragma unroll
  for (int o = 0; o < 4; ++o) {
    const Index own_row = row + (8 * o) + (lane_index() / 4);
    const Index own_column = column + (lane_index() % 4 * kRun);
    if (own_row >= wide.rows || own_column >= wide.columns) continue;
    const Floats<8>& run = total[o];
    *reinterpret_cast<uint4*>(&wide.at<T>(own_row, own_column)) = {
        pack<T>(run[0], run[1]), pack<T>(run[2], run[3]), pack<T>(run[4], run[5]), pack<T>(run[6], run[7])};
  }
}

inline bool suits_tiles(const DroppedCall& call) {
  const auto in_runs = [](const Matrix& matrix) { return matrix.splits_into(Index{2} * kRun); };
  const bool adds = call.result == DroppedResult::kWide && call.first_rank > 0;
  return call.wide.dtype != DType::kFloat32 && !adds && in_runs(call.wide) && in_runs(call.thin) &&
         in_runs(call.factor);
}

template <class T>
void launch_tiles(const DroppedCall& call, const Target& target) {
  const Index down = ceil_div(call.wide.rows, kSide);
  const Index across = ceil_div(call.wide.columns, kSide);
  if (call.result == DroppedResult::kWide) {
    return launch<spread_dropped<T>>(target, {ceil_div(down * across, kWideWarps), kWideWarps * kWarpSize}, call);
  }
  const bool makes_thin = call.result == DroppedResult::kThin;
  const LaunchShape shape{(makes_thin ? down : across) * rank_tiles(call), kSummingWarps * kWarpSize,
                          kSummingWarps * kWarpSize * static_cast<int>(sizeof(Sums))};
  (makes_thin ? launch<sum_dropped<T, true>, DroppedCall>
              : launch<sum_dropped<T, false>, DroppedCall>)(target, shape, call);
}

}  // namespace warpsmith::adapter
