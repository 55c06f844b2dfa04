#pragma once

// The memory accesses that the kernels of expand and reduce share.

#include <cuda/std/array>

#include "routing/matrix.hpp"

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

/// Stores a value that the cache need not keep. Only whole packets get the hint.
template <class T>
__device__ __forceinline__ void store_streaming(T* address, const T& value) {
  if constexpr (std::is_same_v<T, uint4>) {
    // This is __stcs, which clang's CUDA headers lack.
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x), "r"(value.y),
                 "r"(value.z), "r"(value.w)
                 : "memory");
  } else {
    *address = value;
  }
}

}  // namespace warpsmith
