#pragma once

#include "device/launch.cuh"

namespace warpsmith {

inline constexpr int kForEachThreads = 128;

template <class Body>
__global__ void __launch_bounds__(kForEachThreads) for_each_kernel(const __grid_constant__ Body body, Index count) {
  const Index index = (Index{blockIdx.x} * kForEachThreads) + threadIdx.x;
  if (index < count) body(index);
}

/// Calls `body(i)` for i in [0, count), with a thread for each: the GPU's parallel_for.
template <class Body>
void launch_for_each(const Target& target, Index count, const Body& body) {
  launch<for_each_kernel<Body>>(target, {ceil_div(count, kForEachThreads), kForEachThreads}, body, count);
}

/// The GPU's run_pass.
template <class Pass>
void launch_pass(const Pass& pass, const Target& target) {
  launch_for_each(target, pass.count(), pass);
}

}  // namespace warpsmith
