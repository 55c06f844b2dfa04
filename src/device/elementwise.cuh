#pragma once

// The skeleton of ops that treat every element alike. An op supplies:
//
//   In, inputs                       An Inputs<Lanes, Ts...> type, and a member of it.
//   void emit(row, values, slice)    Computes and stores one packet.
//   bool skips(row)                  Optional: whether the row needs no work.

#include "device/launch.cuh"
#include "device/packet.cuh"

namespace warpsmith {

inline constexpr int kElementwiseThreads = 256;

/// Packets that each thread loads before it uses the first.
template <class Op>
inline constexpr int kElementwiseInFlight = Op::In::kChunks == 1 ? 2 : 1;

/// A packet of each input, loaded and waiting for its turn.
template <class In>
struct ElementwiseItem {
  Index row;
  Slice<In::kLanes> slice;
  In::Packets packets;
};

template <int Lanes>
__device__ __forceinline__ Slice<Lanes> slice_in(const Frame& frame, Index row, Index packet) {
  return Slice<Lanes>::at((packet * Lanes) - frame.phase(row), frame.width);
}

template <class Op>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(const __grid_constant__ Op op, const Frame frame, const Index row_packets,
                       const Index packets) {
  using In = Op::In;
  constexpr int kInFlight = kElementwiseInFlight<Op>;
  using Item = ElementwiseItem<In>;
  cuda::std::array<Item, kInFlight> items;

  Index packet = (Index{blockIdx.x} * kInFlight * kElementwiseThreads) + threadIdx.x;
#pragma unroll
  for (Item& item : items) {
    item.slice.missing = Slice<In::kLanes>::kAllLanes;
    if (packet < packets) {
      item.row = packets == row_packets ? 0 : packet / row_packets;
      item.slice = slice_in<In::kLanes>(frame, item.row, packet - (item.row * row_packets));
    }
    if constexpr (requires { op.skips(item.row); }) {
      if (packet < packets && op.skips(item.row)) item.slice.missing = Slice<In::kLanes>::kAllLanes;
    }
    if (!item.slice.empty()) item.packets = In::load(op.inputs.readers(item.row), item.slice);
    packet += kElementwiseThreads;
  }
#pragma unroll
  for (const Item& item : items) {
    if (!item.slice.empty()) op.emit(item.row, In::unpack(item.packets), item.slice);
  }
}

/// Runs `op` on `inputs` over every element of `rows` rows.
template <class Op, class... Tensors>
void launch_elementwise(const Target& target, Op op, const Frame& frame, Index rows, const Tensors&... inputs) {
  if (frame.width == 0) return;
  op.inputs = Op::In::in(frame, inputs...);
  const Index packets = rows * frame.packets();
  const Index blocks = ceil_div(packets, Index{kElementwiseInFlight<Op>} * kElementwiseThreads);
  launch<elementwise_kernel<Op>>(target, {blocks, kElementwiseThreads}, op, frame, frame.packets(), packets);
}

/// The same over every element of `leader`, the output that sets the frame.
template <class Op, class... Tensors>
void launch_elementwise(const Target& target, const Op& op, const Rows& leader, const Tensors&... inputs) {
  launch_elementwise(target, op, Frame::of(leader), leader.count, inputs...);
}

/// Turns operands that are all dense into one long row each.
inline void flatten_if_dense(std::initializer_list<Rows*> operands) {
  if (!std::ranges::all_of(operands, &Rows::dense)) return;
  for (Rows* rows : operands) {
    rows->width *= rows->count;
    rows->count = 1;
    rows->row_stride = 0;
  }
}

}  // namespace warpsmith
