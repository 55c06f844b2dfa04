#pragma once

// The memory accesses that the kernels of expand and reduce share.

#include <cuda/std/array>

#include "device/cache_hints.cuh"
#include "routing/ids.hpp"

namespace warpsmith {

/// Slots that a thread takes together, so that their loads are in flight at once.
inline constexpr int kSlotBatch = 8;

/// The token's entries of `table` from slot `first` on, with `filler` past its last slot.
template <class T>
__device__ __forceinline__ cuda::std::array<T, kSlotBatch> load_batch(const Matrix& table, Index token, Index first,
                                                                      T filler) {
  cuda::std::array<T, kSlotBatch> batch;
  const T* next = &table.at<T>(token, first);
  const int left = static_cast<int>(min(table.columns - first, Index{kSlotBatch}));
#pragma unroll
  for (int i = 0; i < kSlotBatch; ++i, next += table.column_stride) {
    batch[i] = filler;
    if (i < left) batch[i] = *next;
  }
  return batch;
}

}  // namespace warpsmith
