#pragma once

namespace warpsmith {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Starts to fill 16 bytes at a shared address, with `bytes` that are read and then zeros.
/// __pipeline_memcpy_async would branch on their number.
__device__ __forceinline__ void copy_packet_async(unsigned to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

}  // namespace warpsmith
