#pragma once

#include "device/frame.hpp"

namespace warpsmith {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

/// Read from one lane, so that the compiler knows the value to be the same in all.
template <class T>
__device__ __forceinline__ T warp_uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

/// The sum of this lane's value and those before it.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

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

  template <class T>
  [[nodiscard]] __device__ __forceinline__ T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  /// The bits of `sum` on each of four values, in fewer shuffles: each quarter of the lanes finishes one of the
  /// sums.
  [[nodiscard]] __device__ __forceinline__ float4 sums(const float4& values) const {
    if constexpr (Size < 8) {
      return {sum(values.x), sum(values.y), sum(values.z), sum(values.w)};
    } else {
      constexpr int kQuarter = Size / 4;
      const auto halve = [](float low, float high, int distance) {
        const bool upper = (lane_index() & distance) != 0;
        return (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
      };
      const float own = LaneGroup<kQuarter>{}.sum(
          halve(halve(values.x, values.z, 2 * kQuarter), halve(values.y, values.w, 2 * kQuarter), kQuarter));
      const auto of = [&](int quarter) { return __shfl_sync(kWholeWarp, own, quarter * kQuarter, Size); };
      return {of(0), of(1), of(2), of(3)};
    }
  }

  [[nodiscard]] __device__ __forceinline__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
};

}  // namespace warpsmith
