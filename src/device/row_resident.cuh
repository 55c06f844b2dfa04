#pragma once

// The row kernel that reads each row once and holds it in shared memory. row_kernels.cuh describes an Op.

#include <cuda_pipeline.h>

#include "device/group_reduce.cuh"
#include "device/row_columns.cuh"
#include "device/row_share.cuh"

namespace warpsmith::row_kernels {

/// The row in hand and the next, in shared memory. Each thread reads only the slots that it filled, so they need no
/// barrier: a thread refills a stage after its own last read of it.
template <class In, int Rounds>
class Staging {
  using Slots = ThreadSlots<In::kChunks>;

 public:
  __device__ __forceinline__ Staging(uint4* shared, const RowPlan& plan)
      : plan_(plan),
        slots_(Slots::in(shared, plan)),
        to_other_stage_((plan.stages - 1) * In::kChunks * plan.stage_slots) {}

  /// Starts copying a thread's share of a row into the current stage.
  __device__ __forceinline__ void fill(const In& inputs, const RowRange& plain, Index row,
                                       const Share<int, In::kLanes>& share) const {
    if (plain.has(row)) {
      for_each_input([&]<class T>(int input, int first_chunk, T) {
        const T* packet = row_start<const T>(inputs.framed[input].rows, row) + share.first;
#pragma unroll
        for (int round = 0; round < Rounds; ++round, packet += share.step) {
          copy(packet, first_chunk, round, round < share.count);
        }
      });
      return;
    }
    for_each_input([&]<class T>(int input, int first_chunk, T) {
      const auto reader = RowReader<T, In::kLanes>::of(inputs.framed[input], row);
#pragma unroll 1
      for (int round = 0; round < share.count; ++round) {
        const Slice<In::kLanes> slice = share.slice(round);
        const bool whole = reader.reads_whole(slice.full());
        copy(reader.row + slice.column, first_chunk, round, whole);
        if (whole) continue;
        const auto packet = Packet<T, In::kLanes>::gather(reader.row, reader.stride, slice);
#pragma unroll
        for (int chunk = 0; chunk < packet.kChunks; ++chunk)
          slots_.at(first_chunk + chunk, round) = packet.chunks[chunk];
      }
    });
  }

  /// Ends the current stage's copies, if any, and moves to the next stage.
  __device__ __forceinline__ void commit() {
    __pipeline_commit();
    slots_.first += to_other_stage_;
    to_other_stage_ = -to_other_stage_;
  }

  /// Waits for the current stage, which is the older one.
  __device__ __forceinline__ void wait() const {
    if (plan_.stages == 1) __pipeline_wait_prior(0);
    __pipeline_wait_prior(1);
  }

  [[nodiscard]] __device__ __forceinline__ In::Values read(int round) const {
    typename In::Packets packets;
    int next = 0;
    In::for_each([&](auto i) {
#pragma unroll
      for (uint4& chunk : cuda::std::get<i.value>(packets).chunks) chunk = slots_.at(next++, round);
    });
    return In::unpack(packets);
  }

 private:
  /// Calls `body(input, first_chunk, T{})` for each input, whose elements are of type T.
  template <class Body>
  static __device__ __forceinline__ void for_each_input(const Body& body) {
    int first_chunk = 0;
    In::for_each([&](auto i) {
      using InputPacket = cuda::std::tuple_element_t<i.value, typename In::Packets>;
      body(i.value, first_chunk, decltype(InputPacket{}.element(0)){});
      first_chunk += InputPacket::kChunks;
    });
  }

  template <class T>
  __device__ __forceinline__ void copy(const T* packet, int first_chunk, int round, bool wanted) const {
#pragma unroll
    for (int chunk = 0; chunk < Packet<T, In::kLanes>::kChunks; ++chunk) {
      const uint4* source = reinterpret_cast<const uint4*>(packet) + chunk;
      if (wanted) __pipeline_memcpy_async(&slots_.at(first_chunk + chunk, round), source, kPacketBytes);
    }
  }

  const RowPlan& plan_;
  Slots slots_;
  int to_other_stage_;
};

/// Writes one row of partial column sums for the block's cluster. `scratch` is the staging area, one stage of
/// which must hold a float for each of its columns.
template <class Op, int Lanes>
__device__ __forceinline__ void write_column_sums(HeldColumns<Op>& columns, int which,
                                                  const Share<int, Lanes>& share, const RowPlan& plan, int group,
                                                  int width, float* scratch, float* partial) {
  const bool alone = plan.block_rows == 1;
  if (!alone) __syncthreads();  // Every thread has finished with the scratch, which these sums now take.
  float* sums = alone ? partial : &scratch[group * Index{width}];
  for_each_round<HeldColumns<Op>::kRounds>(
      share.count, [&](int round) { store(sums, share.slice(round), columns[round].sums[which]); });
  if (alone) return;
  __syncthreads();  // Every group's sums are in.
  for (int column = static_cast<int>(threadIdx.x); column < width; column += plan.block_threads()) {
    double total = 0.0;  // Narrow rows make hundreds of terms, and equal ones would all round the same way.
    for (int other = 0; other < plan.block_rows; ++other) total += scratch[(other * width) + column];
    partial[column] = static_cast<float>(total);
  }
}

/// Loads the next row during work on this one, and keeps per-column state in registers.
template <class Op>
__global__ void __launch_bounds__(kRowBlockThreads, Op::kResidentThreads / kRowBlockThreads)
    resident(const __grid_constant__ Op op, const __grid_constant__ RowPlan plan, const Frame frame,
             const Index rows, const RowRange plain) {
  using In = Op::In;
  constexpr int kRounds = HeldColumns<Op>::kRounds;
  extern __shared__ __align__(128) uint4 staging_area[];  // NOLINT(*-avoid-c-arrays): CUDA's only spelling.
  __shared__ typename GroupReducer<typename Op::Stat>::Storage reduction_area;

  const Place place = Place::in(plan);
  Index index = place.walk.first + place.group;
  const auto share = Share<int, In::kLanes>::of(plan, place, frame, index);
  Staging<In, kRounds> staging(staging_area, plan);
  const auto prefetch = [&](int rows_ahead) {
    const Index ahead = index + (rows_ahead * place.walk.step);
    if (ahead < rows) staging.fill(op.inputs, plain, ahead, share.opaque());
    staging.commit();
  };

  // The small loads go first, or they would queue behind the rows.
  typename Op::Row next = begin_row(op, min(index, rows - 1));
  cuda::std::array<ColumnLoads<Op>, kRounds> column_loads{};
  for_each_round<kRounds>(share.count,
                          [&](int round) { column_loads[round] = ColumnLoads<Op>::start(op, share.slice(round)); });
#pragma unroll 1
  for (int ahead = 0; ahead < plan.stages; ++ahead) prefetch(ahead);
  GroupReducer<typename Op::Stat> reduce(reduction_area, plan.row_threads, plan.cluster_size);
  HeldColumns<Op> columns(op, column_loads, share.count, staging_area, plan);
  // Calls `body(columns, values, slice)` on each packet of the row in hand.
  const auto visit = [&](const Share<int, In::kLanes>& pass, const auto& body) {
    for_each_round<kRounds>(pass.count,
                            [&](int round) { body(columns[round], staging.read(round), pass.slice(round)); });
  };

  // The trip count is the same for a whole cluster, as the reduction needs. Stages committed past the last row
  // are empty, so no copy outlives the loop.
  for (; index - place.group < rows; index += place.walk.step) {
    Share<int, In::kLanes> pass = share.opaque();
    if (index >= rows) pass.count = 0;
    typename Op::Row row = BeginsRows<Op> ? next : typename Op::Row{};  // Constants fold into the first pass.
    if (index + place.walk.step < rows) next = begin_row(op, index + place.walk.step);
    staging.wait();

    summarise(op, row, index, place.leads() && index < rows, reduce, [&](auto stat) {
      visit(pass, [&](const auto&... packet) { op.accumulate(stat, row, packet...); });
      if constexpr (!std::is_void_v<typename Op::SecondStat>) pass = pass.opaque();
      return reduce(stat);
    });
    if constexpr (Op::kWritesRows) {
      visit(pass.opaque(),
            [&](auto& packet_columns, const auto&... packet) { op.emit(row, packet_columns, packet...); });
    }
    prefetch(plan.stages);
  }

  if constexpr (Op::kColumnSums > 0) {
    static_assert(In::kChunks * kPacketBytes >= In::kLanes * sizeof(float));
    if (op.partial_sums != nullptr) {
#pragma unroll
      for (int which = 0; which < Op::kColumnSums; ++which) {
        write_column_sums(columns, which, share, plan, place.group, static_cast<int>(frame.width),
                          reinterpret_cast<float*>(staging_area),
                          op.partial_sums + (((place.cluster * Op::kColumnSums) + which) * frame.width));
      }
    }
  }
  reduce.close();
}

}  // namespace warpsmith::row_kernels
