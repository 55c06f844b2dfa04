#pragma once

#include "device/warp.cuh"
#include "formats/array.hpp"

namespace warpsmith {

/// Combines a value from each thread of a block of any number of whole warps, in a fixed order, and gives every
/// thread the result. T{} must change nothing when it is combined. A block must synchronise between two calls.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, const Combine& combine) {
  __shared__ array<T, kWarpSize> of_warps;
  value = LaneGroup<kWarpSize>{}.reduce(value, combine);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  return LaneGroup<kWarpSize>{}.reduce(lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : T{},
                                       combine);
}

}  // namespace warpsmith
