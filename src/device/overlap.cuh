#pragma once

// For a kernel that starts before the stream's last one has ended: LaunchShape::overlaps.

#include "core/device.hpp"

namespace warpsmith {

/// Whether the code was built for Hopper or later, where the functions below do something.
inline bool can_overlap(const DeviceInfo& device) { return device.resident_clusters(2) > 0; }

/// Lets the next kernel start. A block that ends does so too.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the last kernel has ended and its writes can be read.
__device__ __forceinline__ void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace warpsmith
