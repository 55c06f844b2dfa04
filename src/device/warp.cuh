#pragma once

#include "device/frame.hpp"

namespace warpsmith {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

/// An aligned run of `Size` lanes of a warp. Each of them gets the same bits.
template <int Size>
struct LaneGroup {
  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, const Combine& combine) const {
#pragma unroll
    for (int distance = Size / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }

  [[nodiscard]] __device__ __forceinline__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};

}  // namespace warpsmith
