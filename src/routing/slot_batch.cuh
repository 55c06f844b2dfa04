#pragma once

#include <cuda/std/array>

#include "routing/matrix.hpp"

namespace warpsmith {

/// Slots that a thread takes together, so that their loads are in flight at once.
inline constexpr int kSlotBatch = 8;

/// A token's positions from slot `first` on, with kNothing past its last slot.
__device__ __forceinline__ cuda::std::array<int, kSlotBatch> load_positions(const Matrix& positions, Index token,
                                                                            Index first) {
  cuda::std::array<int, kSlotBatch> batch;
  const int* next = &positions.at<int>(token, first);
  const int left = static_cast<int>(min(positions.columns - first, Index{kSlotBatch}));
#pragma unroll
  for (int i = 0; i < kSlotBatch; ++i, next += positions.column_stride)
    batch[i] = i < left ? __ldg(next) : kNothing;
  return batch;
}

}  // namespace warpsmith
