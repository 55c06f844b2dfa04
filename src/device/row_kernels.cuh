#pragma once

// The skeleton of every op that reduces along a row, writes the row, or does one and then the other. A plan
// picks one of two kernels for it. An Op derives from RowOp, which has the defaults, and supplies:
//
//   In, inputs           An Inputs<Lanes, Ts...> type, and a member of it.
//   Stat                 What is reduced; see GroupReducer.
//   SecondStat           What a second pass reduces once the first has finished, or void. No larger than Stat.
//   Row                  What a thread knows about one row. If it has a `bool settled`, that skips the second pass.
//   Columns              What it knows about one packet of columns, whatever the row.
//   kReduces, kWritesRows
//   kColumnInputs        How many per-column vectors it reads.
//   kColumnSums          How many sums down each column it makes.
//   kSharedWeights       Whether the resident kernel keeps `Columns::weights` in shared memory, to spare registers.
//   kResidentThreads     How many threads of the resident kernel its registers allow on an SM.
//   kThreadColumns       The most columns that one of them takes.
//   kSparePackets        How many more packets a block of one row takes, with their Columns in shared memory.
//                        They keep a row that is just over a power of two from needing twice the threads.
//
//   Vector  column_input(i)                                  With kColumnInputs. It may be an absent vector.
//   Columns begin_columns(values of each column input)       With kColumnInputs.
//   Row     begin_row(index)                                 Optional. Loads only; it may be called a row ahead.
//   void    accumulate(stat&, row, columns, values, slice)   For each Stat. Must mask the lanes off the row.
//   void    finish(row&, stat, index, leads)                 For each Stat. Only a thread that `leads` may write.
//   void    emit(row, columns&, values, slice)               `store_leader` writes the output that leads the frame.
//
// With kColumnSums, emit adds to `Columns::sums`, and the member `float* partial_sums`, unless it is null,
// gets [plan.clusters, kColumnSums, width] partial sums for column_sum.hpp.

#include "device/launch.cuh"
#include "device/row_resident.cuh"
#include "device/row_streaming.cuh"

namespace warpsmith {

/// An op bound to its inputs and planned for a device.
template <class Op>
struct RowLaunch {
  Op op;
  RowWork work;
  RowPlan plan;

  void operator()(const Target& target) const {
    const LaunchShape shape{plan.clusters * plan.cluster_size, plan.block_threads(), plan.shared_bytes,
                            Op::kReduces ? plan.cluster_size : 1};
    if (plan.resident) {
      launch<row_kernels::resident<Op>>(target, shape, op, plan, work.frame, work.rows,
                                        plain_rows(op.inputs.framed));
    } else {
      launch<row_kernels::streaming<Op>>(target, shape, op, plan, work.frame, work.rows);
    }
  }

  [[nodiscard]] Index partial_sum_bytes() const {
    return plan.clusters * Op::kColumnSums * work.frame.width * Index{sizeof(float)};
  }
};

inline float inverse_width(const Rows& rows) { return 1.0F / static_cast<float>(std::max<Index>(rows.width, 1)); }

template <class Op, class... Tensors>
RowLaunch<Op> plan_row_launch(const DeviceInfo& device, int max_cluster_size, Op op, const Frame& frame,
                              const Rows& first, const Tensors&... others) {
  op.inputs = Op::In::in(frame, first, others...);
  const RowWork work{.rows = first.count,
                     .frame = frame,
                     .packet_bytes = Op::In::kChunks * kPacketBytes,
                     .resident_threads = Op::kResidentThreads,
                     .thread_columns = Op::kThreadColumns,
                     .reduces = Op::kReduces,
                     .writes_rows = Op::kWritesRows,
                     .sums_columns = Op::kColumnSums > 0,
                     .column_inputs = Op::kColumnInputs,
                     .spare_packets = Op::kSparePackets,
                     .weight_bytes = Op::kSharedWeights ? Op::kLanes * int{sizeof(float)} : 0};
  return {op, work, plan_rows(device, work, max_cluster_size)};
}

}  // namespace warpsmith
