// Rows are cut into packets from column 0 whatever their layout, so the layout never changes a sum's order.

#include <bit>

#include "device/launch.cuh"
#include "device/packet.cuh"
#include "device/warp.cuh"
#include "routing/access.cuh"
#include "routing/reduce.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;

template <int Lanes>
struct alignas(Lanes) Codes {
  cuda::std::array<Float8E4M3, Lanes> lanes;
};

// The same packet of any row. If `Whole`, every row of every operand consists of aligned packets.
template <class T, bool Whole>
struct Cut {
  static constexpr int kLanes = kLanesOf<T>;
  using Data = Packet<T, kLanes>;
  using Values = Floats<kLanes>;

  Slice<kLanes> slice;

  static __device__ __forceinline__ Cut at(Index packet, Index width) {
    Cut cut;
    cut.slice = Slice<kLanes>::at(packet * kLanes, width);
    return cut;
  }

  [[nodiscard]] __device__ __forceinline__ Data read(const Matrix& matrix, Index row) const {
    const T* start = &matrix.at<T>(row, 0);
    return Whole ? Data::load(start + slice.column) : Data::gather(start, matrix.column_stride, slice);
  }

  /// For a packet that nothing reads again.
  [[nodiscard]] __device__ __forceinline__ Data read_once(const Matrix& matrix, Index row) const {
    if constexpr (Whole) {
      Data data;
      data.chunks[0] = __ldcs(reinterpret_cast<const uint4*>(&matrix.at<T>(row, 0) + slice.column));
      return data;
    } else {
      return read(matrix, row);
    }
  }

  __device__ __forceinline__ void write(const Matrix& matrix, Index row, Values values, float factor) const {
#pragma unroll
    for (float& value : values) value *= factor;
    T* start = &matrix.at<T>(row, 0);
    if constexpr (Whole) {
      store_streaming(reinterpret_cast<uint4*>(start + slice.column), Data::rounded(values).chunks[0]);
    } else {
      store(start, slice, values);
    }
  }

  __device__ __forceinline__ void write_e4m3(const Matrix& matrix, Index row, const Values& values,
                                             float factor) const {
    Codes<kLanes> codes;
    Float8E4M3* first = &matrix.at<Float8E4M3>(row, slice.column);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      codes.lanes[lane] = from_float<Float8E4M3>(values[lane] * factor);
      if (!Whole && slice.has(lane)) first[lane] = codes.lanes[lane];
    }
    if (Whole) *reinterpret_cast<Codes<kLanes>*>(first) = codes;
  }
};

// The weights of a batch of slots. The test of their dtype comes first, so that the loads go out together.
__device__ __forceinline__ Floats<kSlotBatch> load_weights(const Matrix& weights, Index token, Index first) {
  const auto load_as = [&]<class T>(T) {
    const auto batch = load_batch(weights, token, first, T{});
    Floats<kSlotBatch> values;
#pragma unroll
    for (int i = 0; i < kSlotBatch; ++i) values[i] = to_float(batch[i]);
    return values;
  };
  static_assert(kSlotBatch == 8);
  if (!weights) return {1, 1, 1, 1, 1, 1, 1, 1};
  if (weights.dtype == DType::kFloat32) return load_as(float{});
  return weights.dtype == DType::kBFloat16 ? load_as(BFloat16{}) : load_as(Float16{});
}

// Adds a batch of the token's slots to `sums`. A position past the last row gives NaN.
template <class C>
__device__ __forceinline__ void add_slots(const SlotSumCall& call, const C& cut, Index token, Index first,
                                          typename C::Values& sums) {
  const auto rows = load_batch(call.positions, token, first, kNothing);
  const auto weights = load_weights(call.weights, token, first);
  cuda::std::array<typename C::Data, kSlotBatch> packets{};
#pragma unroll
  for (int i = 0; i < kSlotBatch; ++i) {
    if (rows[i] >= 0 && rows[i] < call.x.rows) packets[i] = cut.read_once(call.x, rows[i]);
  }
#pragma unroll
  for (int i = 0; i < kSlotBatch; ++i) {
    if (rows[i] < 0) continue;
    const float factor = rows[i] < call.x.rows ? weights[i] * call.row_scale(rows[i]) : NAN;
    const auto values = packets[i].floats();
#pragma unroll
    for (int lane = 0; lane < C::kLanes; ++lane) sums[lane] = fmaf(values[lane], factor, sums[lane]);
  }
}

// A thread for each packet of y.
template <class C>
__global__ void __launch_bounds__(kThreads, 3)
    reduce_kernel(const __grid_constant__ SlotSumCall call, const Index row_packets) {
  const Index item = (Index{blockIdx.x} * kThreads) + threadIdx.x;
  const Index token = item / row_packets;
  if (token >= call.y.rows) return;
  const C cut = C::at(item - (token * row_packets), call.x.columns);
  typename C::Values sums{};
#pragma unroll 1
  for (Index first = 0; first < call.positions.columns; first += kSlotBatch)
    add_slots(call, cut, token, first, sums);
  if (call.y.dtype == DType::kFloat8E4M3) {
    cut.write_e4m3(call.y, token, sums, call.final_scale());
  } else {
    cut.write(call.y, token, sums, call.final_scale());
  }
}

__global__ void __launch_bounds__(kThreads) count_uses_kernel(const Matrix positions, int* uses, const Index rows) {
  const Index slot = (Index{blockIdx.x} * kThreads) + threadIdx.x;
  if (slot >= positions.size()) return;
  const int row = positions.at<int>(slot / positions.columns, slot % positions.columns);
  if (row >= 0 && row < rows) atomicAdd(&uses[row], 1);
}

// A thread's packets of a row that `lanes` threads of a warp share.
struct Share {
  int lane;
  int lanes;
  Index row_packets;
};

// Writes this thread's part of the row's gradient, and returns its part of x[row] · grad_y[token].
template <class C>
__device__ __forceinline__ float slot_gradients(const SlotSumCall& call, const Share& share, Index token, int row,
                                                float factor) {
  constexpr int kInFlight = 4;
  float dot = 0;
  for (Index first = share.lane; first < share.row_packets; first += Index{kInFlight} * share.lanes) {
    cuda::std::array<typename C::Data, kInFlight> upstream{};
    cuda::std::array<typename C::Data, kInFlight> x{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Index packet = first + (Index{i} * share.lanes);
      if (packet >= share.row_packets) break;
      upstream[i] = C::at(packet, call.x.columns).read(call.grad_y, token);
      if (call.grad_weights) x[i] = C::at(packet, call.x.columns).read(call.x, row);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Index packet = first + (Index{i} * share.lanes);
      if (packet >= share.row_packets) break;
      const auto gradient = upstream[i].floats();
      const auto values = x[i].floats();
#pragma unroll
      for (int lane = 0; lane < C::kLanes; ++lane) dot = fmaf(values[lane], gradient[lane], dot);
      if (call.grad_x) C::at(packet, call.x.columns).write(call.grad_x, row, gradient, factor);
    }
  }
  return dot;
}

// Group i of `lanes` threads takes slot i, and also clears row i of grad_x if no slot points at it.
template <class C>
__global__ void __launch_bounds__(kThreads)
    reduce_backward_kernel(const __grid_constant__ SlotSumCall call, const Index row_packets, const int lanes) {
  const Index group = (Index{blockIdx.x} * (kThreads / lanes)) + (threadIdx.x / lanes);
  const Share share{static_cast<int>(threadIdx.x) % lanes, lanes, row_packets};
  const bool is_slot = group < call.positions.size();
  const bool clears = group < call.grad_x.rows && call.uses[group] == 0;
  const Index token = is_slot ? group / call.positions.columns : 0;
  const Index k = group - (token * call.positions.columns);
  const int row = is_slot ? call.positions.at<int>(token, k) : kNothing;

  float grad_weight = row < 0 ? 0.0F : NAN;
  if (row >= 0 && row < call.x.rows) {
    const float factor = call.factor(token, k, row) * call.final_scale();
    grad_weight = slot_gradients<C>(call, share, token, row, call.uses[row] == 1 ? factor : NAN);
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    grad_weight += __shfl_xor_sync(kWholeWarp, grad_weight, distance);
  }
  if (is_slot && call.grad_weights && share.lane == 0) {
    if (row >= 0 && row < call.x.rows) grad_weight = grad_weight * call.row_scale(row) * call.final_scale();
    call.grad_weights.set_number(token, k, grad_weight);
  }
  for (Index packet = share.lane; clears && packet < row_packets; packet += lanes) {
    C::at(packet, call.x.columns).write(call.grad_x, group, {}, 0.0F);
  }
}

// Calls `body(Cut{}, packets in a row)`.
template <class Body>
void with_cut(const SlotSumCall& call, const Body& body) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    const auto splits = [](const Matrix& matrix) {
      return matrix.splits_into(Index{kLanesOf<T>} * size_of(matrix.dtype));
    };
    const Index row_packets = ceil_div(call.x.columns, kLanesOf<T>);
    if (splits(call.x) && splits(call.y) && splits(call.grad_y) && splits(call.grad_x)) {
      body(Cut<T, true>{}, row_packets);
    } else {
      body(Cut<T, false>{}, row_packets);
    }
  });
}

void forward(const SlotSumCall& call, const Target& target) {
  with_cut(call, [&]<class C>(C, Index row_packets) {
    launch<reduce_kernel<C>>(target, {ceil_div(call.y.rows * row_packets, kThreads), kThreads}, call, row_packets);
  });
}

void backward(const SlotSumCall& call, const Target& target) {
  const Index slots = call.positions.size();
  if (call.x.rows > 0) {
    check_cuda(cudaMemsetAsync(call.uses, 0, call.x.rows * sizeof(int), static_cast<cudaStream_t>(target.stream)),
               "clear a buffer");
  }
  launch<count_uses_kernel>(target, {ceil_div(slots, kThreads), kThreads}, call.positions, call.uses, call.x.rows);
  with_cut(call, [&]<class C>(C, Index row_packets) {
    const auto lanes = static_cast<int>(std::bit_ceil<unsigned>(std::min<Index>(row_packets, kWarpSize)));
    const Index blocks = ceil_div(std::max(slots, call.grad_x.rows), kThreads / lanes);
    launch<reduce_backward_kernel<C>>(target, {blocks, kThreads}, call, row_packets, lanes);
  });
}

}  // namespace

const ReduceKernels kReduceCuda{forward, backward};

}  // namespace warpsmith
