#pragma once

// The skeleton of every op that reduces along a row, writes the row, or does one and then the other. A plan
// picks one of two kernels for it. An Op supplies:
//
//   In, inputs           An Inputs<Lanes, Ts...> type, and a member of it.
//   Stat                 What is reduced; see GroupReducer.
//   Row                  What a thread knows about one row.
//   Columns              What it knows about one packet of columns, whatever the row.
//   kReduces, kWritesRows, kSumsColumns
//   kResidentThreads     How many threads of the resident kernel its registers allow on an SM.
//   kThreadColumns       The most columns that one of them takes.
//
//   Vector  column_input()                                   A per-column vector, or an absent one.
//   Columns begin_columns(values of column_input)
//   Row     begin_row(index)                                 Loads only; it may be called a row ahead.
//   void    accumulate(stat&, row, columns, values, slice)   Must mask the lanes that are off the row.
//   void    finish(row&, stat, index, leads)                 Only a thread that `leads` may write.
//   void    emit(row, columns&, values, slice)
//
// With kSumsColumns, emit adds to `Columns::sums`, and the member `float* partial_sums`, unless it is null,
// gets [plan.clusters, width] partial sums for launch_column_sum.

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
      launch<row_kernels::resident<Op>>(target, shape, op, plan, work.frame, work.rows);
    } else {
      launch<row_kernels::streaming<Op>>(target, shape, op, plan, work.frame, work.rows);
    }
  }
};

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
                     .sums_columns = Op::kSumsColumns};
  return {op, work, plan_rows(device, work, max_cluster_size)};
}

}  // namespace warpsmith
