#pragma once

#include "device/warp.cuh"
#include "formats/array.hpp"

namespace warpsmith {

/// Combines a value from each thread of a block of any number of whole warps, and gives every thread the result.
/// `across_warp(value)` does that for a warp, and `none` changes nothing. A block must synchronise between calls.
template <class T, class AcrossWarp>
__device__ __forceinline__ T block_reduce(T value, const AcrossWarp& across_warp, T none = {}) {
  __shared__ array<T, kWarpSize> of_warps;
  value = across_warp(value);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  return across_warp(lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : none);
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, [](T own) { return LaneGroup<kWarpSize>{}.sum(own); });
}

}  // namespace warpsmith
