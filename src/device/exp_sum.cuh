#pragma once

#include <cfloat>

#include "formats/array.hpp"
#include "formats/fast_math.hpp"

namespace warpsmith {

/// A Stat for GroupReducer that finds the denominator of a softmax in one pass, rescaling its sum as the maximum
/// rises.
struct ExpSum {
  float max = -FLT_MAX;  ///< Finite, so that a run of -inf adds 0 and not NaN.
  float sum = 0.0F;      ///< Of exp(value - max).

  /// Lanes off the row must hold -inf.
  template <std::size_t Lanes>
  __device__ __forceinline__ void add(const array<float, Lanes>& z) {
    float raised = max;
#pragma unroll
    for (const float value : z) raised = fmaxf(raised, value);
    float packet = 0.0F;
#pragma unroll
    for (const float value : z) packet += fast_exp(value - raised);
    sum = (sum * fast_exp(max - raised)) + packet;
    max = raised;
  }

  template <class Group>
  [[nodiscard]] __device__ __forceinline__ ExpSum across(const Group& lanes) const {
    const float highest = lanes.max(max);
    return {highest, lanes.sum(sum * fast_exp(max - highest))};
  }
};

}  // namespace warpsmith
