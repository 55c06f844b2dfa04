#pragma once

#include <type_traits>

namespace warpsmith {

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

/// The 32-byte sector that holds `address`.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace warpsmith
