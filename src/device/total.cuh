#pragma once

// A few FP64 sums over a range of indices, in a fixed order. An op supplies:
//
//   Sums                 Zero when value-initialised, with an operator+.
//   Sums terms(index)    What one index adds.
//   void finish(sums)    Runs in one thread.

#include <cub/block/block_reduce.cuh>

#include "device/launch.cuh"

namespace warpsmith {

inline constexpr int kTotalThreads = 512;

/// A grid of one block finishes the sums. A larger one leaves its blocks' sums in `partials`, and a second
/// launch of one block, told how many there are, adds those.
template <class Op>
__global__ void __launch_bounds__(kTotalThreads)
    total_kernel(const __grid_constant__ Op op, Index count, typename Op::Sums* partials, bool from_partials) {
  using Sums = Op::Sums;
  using BlockReduce = cub::BlockReduce<Sums, kTotalThreads>;
  __shared__ typename BlockReduce::TempStorage storage;

  Sums sums{};
  const Index first = (Index{blockIdx.x} * kTotalThreads) + threadIdx.x;
  if (from_partials) {
    if (first < count) sums = partials[first];
  } else {
#pragma unroll 4
    for (Index index = first; index < count; index += Index{gridDim.x} * kTotalThreads)
      sums = sums + op.terms(index);
  }
  sums = BlockReduce(storage).Sum(sums);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    op.finish(sums);
  } else {
    partials[blockIdx.x] = sums;
  }
}

template <class Op>
void launch_total(const Target& target, const Op& op, Index count, void* workspace, Index workspace_bytes) {
  auto* partials = static_cast<Op::Sums*>(workspace);
  const Index most = std::min<Index>(workspace_bytes / sizeof(typename Op::Sums), kTotalThreads);
  const Index blocks = count <= Index{8} * kTotalThreads ? 1 : std::min(ceil_div(count, kTotalThreads), most);
  launch<total_kernel<Op>>(target, {blocks, kTotalThreads}, op, count, partials, false);
  if (blocks > 1) launch<total_kernel<Op>>(target, {1, kTotalThreads}, op, blocks, partials, true);
}

}  // namespace warpsmith
