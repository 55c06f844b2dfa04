#pragma once

// Turns a head's logits into shifted powers of two while they are still in the accumulators.

#include "formats/powers.hpp"
#include "gemm/sm90/bulk_epilogues.cuh"

namespace warpsmith::sm90 {

/// `Output` then gets them out. A lane has sums of two rows, eight apart, in each of one or two runs. Four lanes
/// share those rows.
template <class Output, int Runs>
struct ExponentialsEpilogue : Output {
  static_assert(Runs == 1 || Runs == 2);
  static constexpr int kColumns = Runs * kRowDotColumns;
  static constexpr int kRunSums = kRowDotColumns / 2;
  static constexpr int kSums = Runs * kRunSums;
  using Sums = WarpSums<kSums>;
  using Output::arguments;

  int target = -1;  ///< The column for the row that has this lane's number.

  __device__ __forceinline__ void preview(const Tile& tile) {
    const bool has_row = lane_index() < lesser(kWarpRows, tile.extent - tile.row);
    target = has_row ? arguments.call.target_column(tile.row + lane_index()) : -1;
  }

  __device__ __forceinline__ void adjust(Sums& sums, const Tile& tile) const {
    const GemmCall& call = arguments.call;
    const bool picks = target >= tile.column && target - tile.column < kColumns;
    if (__any_sync(kWholeWarp, static_cast<int>(picks)) != 0 || call.b.columns - tile.column < kColumns) {
      leave_out(sums, tile);
    }
    const int quarter = lane_index() % 4;
    const int own_run = (tile.column / kRowDotColumns) + (quarter / 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 first = exponentiate(sums, 0, half);
      const float2 second = Runs == 2 ? exponentiate(sums, Runs - 1, half) : first;
      const float2 own = quarter < 2 ? first : second;
      const int row = row_of(tile, half);
      if (row < tile.extent && quarter < 2 * Runs && own_run * kRowDotColumns < call.b.columns) {
        call.shifts.at<float>(row, own_run)[quarter % 2] = quarter % 2 == 0 ? own.x : own.y;
      }
    }
  }

 private:
  __device__ __forceinline__ static int row_of(const Tile& tile, int half) {
    return tile.row + (lane_index() / 4) + (8 * half);
  }

  /// Of the sums of one row, the place of the nth.
  __device__ __forceinline__ static int place(int nth, int half) { return (nth / 2 * 4) + (2 * half) + (nth % 2); }

  /// Saves the targets' logits, and makes them and the columns past the last -inf.
  __device__ __forceinline__ void leave_out(Sums& sums, const Tile& tile) const {
    const GemmCall& call = arguments.call;
    const int first = tile.column + (lane_index() % 4 * 2);
    const int left = call.b.columns - first;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = __shfl_sync(kWholeWarp, target, (lane_index() / 4) + (8 * half)) - first;
      float picked = 0;
#pragma unroll
      for (int nth = 0; nth < kSums / 2; ++nth) {
        const int column = (nth / 2 * 8) + (nth % 2);
        float& sum = sums[place(nth, half)];
        picked = column == own ? sum : picked;
        sum = column == own || column >= left ? -INFINITY : sum;
      }
      if (own >= 0 && own < kColumns && own % 8 < 2) {
        call.picked.at<float>(row_of(tile, half)) = binary_exponent(picked);
      }
    }
  }

  /// Returns the shift and the sum of one row's run.
  __device__ __forceinline__ static float2 exponentiate(Sums& sums, int run, int half) {
    const auto at = [&](int nth) -> float& { return sums[(run * kRunSums) + place(nth, half)]; };
    float highest = at(0);
#pragma unroll
    for (int nth = 1; nth < kRunSums / 2; ++nth) highest = fmaxf(highest, at(nth));
    highest = LaneGroup<4>{}.max(highest);
    const float shift = shift_for(binary_exponent(highest));
    float total = 0;
#pragma unroll
    for (int nth = 0; nth < kRunSums / 2; ++nth) {
      at(nth) = shifted_power(at(nth), shift);
      total += at(nth);
    }
    return {shift, LaneGroup<4>{}.sum(total)};
  }
};

}  // namespace warpsmith::sm90
