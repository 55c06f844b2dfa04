#pragma once

// The skeleton of ops that add up a term for every element. An op supplies:
//
//   In, inputs                    An Inputs<Lanes, Ts...> type, and a member of it.
//   bool  keeps(row)              Whether the row is read and counted.
//   float sum(values, slice)      One packet's terms. Must mask the lanes that are off the row.

#include "device/block_reduce.cuh"
#include "device/elementwise.cuh"

namespace warpsmith {

inline constexpr int kSummedInFlight = 2;

/// Each block takes `rounds` times kSummedInFlight packets a thread, and leaves their sum in `partials`.
template <class Op>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_sum_kernel(const __grid_constant__ Op op, const Frame frame, const Index rows,
                           const Index row_packets, const int rounds, double* partials) {
  using In = Op::In;
  const Index first = (Index{blockIdx.x} * rounds * kSummedInFlight * kElementwiseThreads) + threadIdx.x;
  Index row = first / row_packets;
  Index packet = first - (row * row_packets);
  // A thread's step, as whole rows and the packets that are left over.
  const int row_step = kElementwiseThreads / static_cast<int>(min(row_packets, Index{kElementwiseThreads + 1}));
  const int packet_step = kElementwiseThreads - static_cast<int>(row_step * row_packets);

  float sum = 0.0F;
  for (int round = 0; round < rounds; ++round) {
    cuda::std::array<ElementwiseItem<In>, kSummedInFlight> items;
#pragma unroll
    for (ElementwiseItem<In>& item : items) {
      item.slice.missing = Slice<In::kLanes>::kAllLanes;
      if (row < rows && op.keeps(row)) item.slice = slice_in<In::kLanes>(frame, row, packet);
      if (!item.slice.empty()) item.packets = In::load(op.inputs.readers(row), item.slice);
      packet += packet_step;
      row += row_step + (packet >= row_packets ? 1 : 0);
      if (packet >= row_packets) packet -= row_packets;
    }
#pragma unroll
    for (const ElementwiseItem<In>& item : items) {
      if (!item.slice.empty()) sum += op.sum(In::unpack(item.packets), item.slice);
    }
  }
  const double total = block_sum(static_cast<double>(sum));
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

/// Returns how many `partials` it writes, which is at most `most`. Their bits depend on the shape alone.
template <class Op, class... Tensors>
Index launch_elementwise_sum(const Target& target, Op op, double* partials, Index most, const Rows& first,
                             const Tensors&... others) {
  if (first.width == 0 || first.count == 0) return 0;
  const Frame frame = Frame::of_dense(first);
  op.inputs = Op::In::in(frame, first, others...);
  const Index steps = ceil_div(first.count * frame.packets(), Index{kSummedInFlight} * kElementwiseThreads);
  const Index rounds = ceil_div(steps, most);
  const Index blocks = ceil_div(steps, rounds);
  launch<elementwise_sum_kernel<Op>>(target, {blocks, kElementwiseThreads}, op, frame, first.count, frame.packets(),
                                     static_cast<int>(rounds), partials);
  return blocks;
}

}  // namespace warpsmith
