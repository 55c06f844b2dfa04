#pragma once

// Stats for GroupReducer that build a RowSummary in one pass, rescaling their sums as the maximum rises.

#include "device/exp_sum.cuh"
#include "loss/cross_entropy_math.hpp"

namespace warpsmith {

struct SoftmaxStat : ExpSum {
  float picked = 0.0F;  ///< From the one thread that sees the target.

  template <class Group>
  [[nodiscard]] __device__ __forceinline__ SoftmaxStat across(const Group& lanes) const {
    return {ExpSum::across(lanes), lanes.sum(picked)};
  }

  [[nodiscard]] __device__ __forceinline__ RowSummary summary() const { return {max, sum, picked}; }
};

/// Adds what label smoothing and the predicted token need.
struct FullSoftmaxStat {
  SoftmaxStat softmax;
  float spread = 0.0F;
  float weight = 0.0F;  ///< Of the classes in `spread`.
  float unused = 0.0F;  ///< Fills the gap before argmax: every word is sent.
  Index argmax = 0;

  /// `spread` as measured from a higher maximum.
  [[nodiscard]] __device__ __forceinline__ float spread_from(float max) const {
    return weight == 0.0F ? spread : spread + (weight * (max - softmax.max));
  }

  template <class Group>
  [[nodiscard]] __device__ __forceinline__ FullSoftmaxStat across(const Group& lanes) const {
    const SoftmaxStat merged = softmax.across(lanes);
    const Index candidate = softmax.max == merged.max ? argmax : INT64_MAX;
    return {.softmax = merged,
            .spread = lanes.sum(spread_from(merged.max)),
            .weight = lanes.sum(weight),
            .argmax = lanes.reduce(candidate, [](Index a, Index b) { return a < b ? a : b; })};
  }

  [[nodiscard]] __device__ __forceinline__ RowSummary summary() const {
    return {softmax.max, softmax.sum, softmax.picked, spread, argmax};
  }
};

}  // namespace warpsmith
