#pragma once

// Which packets of which rows a thread of a row kernel takes.

#include "device/packet.cuh"
#include "device/row_plan.hpp"

namespace warpsmith::row_kernels {

/// A thread's part in the plan.
struct Place {
  int lane;   ///< Among the row's threads in this block.
  int group;  ///< Among the block's rows.
  int rank;   ///< Of the block in its cluster.
  Index cluster;
  RowWalk walk;

  static __device__ __forceinline__ Place in(const RowPlan& plan) {
    const Index cluster = blockIdx.x >> (__ffs(plan.cluster_size) - 1);
    return {.lane = static_cast<int>(threadIdx.x) & (plan.row_threads - 1),
            .group = static_cast<int>(threadIdx.x) >> (__ffs(plan.row_threads) - 1),
            .rank = static_cast<int>(blockIdx.x) & (plan.cluster_size - 1),
            .cluster = cluster,
            .walk = plan.walk(cluster)};
  }

  [[nodiscard]] __device__ __forceinline__ bool leads() const { return lane == 0 && rank == 0; }
};

/// The packets that a thread takes from a row of one phase: `count` of them, `step` columns apart. Only the
/// first and the last can have lanes off the row.
template <class Integer, int Lanes>
struct Share {
  Integer first;
  int step;
  int count;
  unsigned first_missing;
  unsigned last_missing;

  static __device__ __forceinline__ Share of(const RowPlan& plan, const Place& place, const Frame& frame,
                                             Index row) {
    const int phase = frame.phase(row);
    const auto block_packets = static_cast<Integer>(plan.block_packets);
    const Integer packet = (place.rank * block_packets) + place.lane;
    const Integer columns = static_cast<Integer>(frame.width) + phase;
    const Integer row_packets = (columns + Lanes - 1) / Lanes;
    const Integer packets = max(min((place.rank + 1) * block_packets, row_packets) - packet, Integer{0});
    const int count = static_cast<int>((packets + plan.row_threads - 1) >> (__ffs(plan.row_threads) - 1));

    constexpr unsigned kAll = Slice<Lanes>::kAllLanes;
    const Integer first = (packet * Lanes) - phase;
    const bool ends_row = packet + (Integer{count - 1} * plan.row_threads) == row_packets - 1;
    return {.first = first,
            .step = plan.row_threads * Lanes,
            .count = count,
            .first_missing = first < 0 ? ~(~0U << static_cast<int>(-first)) & kAll : 0,
            .last_missing = ends_row ? (~1U << (static_cast<int>(columns - 1) & (Lanes - 1))) & kAll : 0};
  }

  [[nodiscard]] __device__ __forceinline__ bool full() const { return (first_missing | last_missing) == 0; }

  [[nodiscard]] __device__ __forceinline__ Slice<Lanes> slice(int round) const {
    return {first + (Integer{round} * step),
            (round == 0 ? first_missing : 0) | (round == count - 1 ? last_missing : 0)};
  }

  /// A copy that the compiler cannot see through. What is derived from it is worked out where it is used,
  /// and not kept across the loop over rows in registers that the columns need.
  [[nodiscard]] __device__ __forceinline__ Share opaque() const {
    Share copy = *this;
    asm volatile("" : "+r"(copy.first), "+r"(copy.step), "+r"(copy.count));
    return copy;
  }
};

/// Calls `body(round)` for each round below `count`, unrolled so that the round can index registers.
template <int Most, class Body>
__device__ __forceinline__ void for_each_round(int count, const Body& body) {
#pragma unroll
  for (int round = 0; round < Most; ++round) {
    if (round >= count) break;
    body(round);
  }
}

}  // namespace warpsmith::row_kernels
