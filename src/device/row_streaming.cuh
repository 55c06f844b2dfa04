#pragma once

// The row kernel for any width, which reads a row from global memory for each pass over it. row_kernels.cuh
// describes an Op.

#include "device/group_reduce.cuh"
#include "device/row_op.cuh"
#include "device/row_share.cuh"

namespace warpsmith::row_kernels {

/// Calls `body(columns, values, slice)` on each packet of a thread's share, with several loads in flight.
template <class Op, class Body>
__device__ __forceinline__ void stream_share(const Op& op, const typename Op::In::Readers& readers,
                                             const Share<Index, Op::In::kLanes>& share, const Body& body) {
  using In = Op::In;
  constexpr int kInFlight = In::kChunks == 1 ? 4 : 2;
  for (int round = 0; round < share.count; round += kInFlight) {
    cuda::std::array<typename In::Packets, kInFlight> packets;
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (round + k < share.count) packets[k] = In::load(readers, share.slice(round + k));
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (round + k >= share.count) break;
      const Slice<In::kLanes> slice = share.slice(round + k);
      body(ColumnLoads<Op>::start(op, slice).columns(op), In::unpack(packets[k]), slice);
    }
  }
}

/// Keeps the column sums in the cluster's rows of partial sums. The phase never changes,
/// so this thread alone wrote them for the cluster's earlier rows.
template <class Op>
__device__ __forceinline__ void emit_and_sum(const Op& op, const typename Op::Row& row,
                                             typename Op::Columns& columns, const typename Op::In::Values& values,
                                             const Slice<Op::In::kLanes>& slice, Index cluster, Index width,
                                             bool first_row) {
  const bool sums = op.partial_sums != nullptr;
  const auto partial = [&](int which) { return op.partial_sums + (((cluster * Op::kColumnSums) + which) * width); };
#pragma unroll
  for (int which = 0; which < Op::kColumnSums; ++which) {
    if (sums && !first_row) columns.sums[which] = load_columns({partial(which), 1}, slice);
  }
  op.emit(row, columns, values, slice);
#pragma unroll
  for (int which = 0; which < Op::kColumnSums; ++which) {
    if (sums) store(partial(which), slice, columns.sums[which]);
  }
}

template <class Op>
__global__ void __launch_bounds__(kRowBlockThreads,
                                  Op::kColumnSums > 0 || !std::is_void_v<typename Op::SecondStat> ? 1 : 2)
    streaming(const __grid_constant__ Op op, const __grid_constant__ RowPlan plan, const Frame frame,
              const Index rows) {
  using In = Op::In;
  using Columns = Op::Columns;
  __shared__ typename GroupReducer<typename Op::Stat>::Storage reduction_area;
  GroupReducer<typename Op::Stat> reduce(reduction_area, plan.row_threads, Op::kReduces ? plan.cluster_size : 1);
  const Place place = Place::in(plan);

  for (Index block_row = place.walk.first; block_row < rows; block_row += place.walk.step) {
    const bool active = block_row + place.group < rows;
    const Index index = active ? block_row + place.group : block_row;
    auto share = Share<Index, In::kLanes>::of(plan, place, frame, index);
    if (!active) share.count = 0;
    const typename In::Readers readers = op.inputs.readers(index);
    typename Op::Row row = begin_row(op, index);

    summarise(op, row, index, active && place.leads(), reduce, [&](auto stat) {
      stream_share(op, readers, share, [&](const auto&... packet) { op.accumulate(stat, row, packet...); });
      return reduce(stat);
    });
    if constexpr (Op::kWritesRows) {
      stream_share(op, readers, share, [&](Columns columns, const In::Values& values, const auto& slice) {
        if constexpr (Op::kColumnSums > 0) {
          emit_and_sum(op, row, columns, values, slice, place.cluster, frame.width, block_row == place.walk.first);
        } else {
          op.emit(row, columns, values, slice);
        }
      });
    }
  }
  reduce.close();
}

}  // namespace warpsmith::row_kernels
