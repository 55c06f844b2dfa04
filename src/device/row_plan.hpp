#pragma once

// Launch plans for the row kernels: pure functions of a device's facts and a shape.

#include "core/device.hpp"
#include "device/frame.hpp"

namespace warpsmith {

/// The largest block.
inline constexpr int kRowBlockThreads = 512;
/// Columns for which one thread can hold a weight and a sum in registers.
inline constexpr int kRegisterColumns = 40;
/// Room kept in each block for static shared memory: the reduction's, and the spare packets' columns.
inline constexpr int kReductionSharedBytes = 2560;

struct RowWork {
  Index rows = 0;
  Frame frame;
  int packet_bytes = kPacketBytes;          ///< Of all inputs together.
  int resident_threads = kRowBlockThreads;  ///< On an SM, as the resident kernel's registers allow.
  int thread_columns = kRegisterColumns;    ///< The most that one of them takes.
  bool reduces = true;
  bool writes_rows = true;
  bool sums_columns = false;
  int column_inputs = 1;  ///< Per-column vectors that each block loads before its first row.
  int spare_packets = 0;  ///< That a block of one row can take beyond its threads' columns.
  int weight_bytes = 0;   ///< What the resident kernel keeps in shared memory for each packet, beside the stages.
};

/// The rows of a block's first group. Each other group takes the rows after those of the one before it.
struct RowWalk {
  Index first;
  Index step;
};

/// A group of `row_threads` threads in each of `cluster_size` blocks shares a row.
struct RowPlan {
  /// The row waits in shared memory between the passes. Otherwise each pass streams it from global memory.
  bool resident = false;
  int row_threads = 1;      ///< A power of two.
  int block_rows = 1;       ///< Groups in a block. 1 in a cluster.
  int cluster_size = 1;     ///< A power of two. With no reduction these blocks are launched independently.
  Index clusters = 0;       ///< In the grid. Each writes one row of partial column sums.
  Index row_step = 0;       ///< Between the rows of a walk.
  Index whole_walks = 0;    ///< The first clusters, which have a walk each.
  int walk_parts = 1;       ///< How many of the other clusters share a walk, taking its rows in turn.
  Index block_packets = 0;  ///< The share of a row that one block takes.
  int stages = 0;           ///< Rows that a group keeps in shared memory: 2, or 1 if two do not fit.
  int stage_slots = 0;      ///< Packets of one input in one stage of a block, for whole warps.
  int shared_bytes = 0;

  [[nodiscard]] WS_HOST_DEVICE int block_threads() const { return row_threads * block_rows; }

  [[nodiscard]] WS_HOST_DEVICE RowWalk walk(Index cluster) const {
    if (cluster < whole_walks) return {cluster * block_rows, row_step};
    const auto part = static_cast<int>(cluster - whole_walks);
    return {((whole_walks + (part / walk_parts)) * block_rows) + ((part % walk_parts) * row_step),
            walk_parts * row_step};
  }
};

/// Spreads a row over at most `max_cluster_size` blocks. Where threads keep state by column, all the rows of
/// a group have the same phase.
RowPlan plan_rows(const DeviceInfo& device, const RowWork& work, int max_cluster_size);

}  // namespace warpsmith
