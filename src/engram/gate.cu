// Forward, a small block takes one row, and holds it in registers between its two passes if it fits.
//
// Backward, v's gradient is a sum over streams and the weight's a sum over tokens. So a block stays on its SM and
// takes whole tokens, a stream at a time, and each of its threads owns one piece of the columns: the first sum is
// in registers, and the second in shared memory. The rows to come are prefetched to L2, which takes neither. A row
// too wide for one block is cut into slabs, and its own sums then come from a kernel that runs before.

#include <climits>

#include "device/block_reduce.cuh"
#include "device/column_sum.hpp"
#include "device/launch.cuh"
#include "engram/access.cuh"
#include "engram/gate.hpp"

namespace warpsmith::engram {
namespace {

constexpr int kRowThreads = 512;
constexpr int kHeldPieces = 2;  // By each thread, forward.
constexpr int kSlabThreads = 1024;

template <std::size_t Count>
__device__ __forceinline__ array<float, Count> block_sums(const array<float, Count>& own) {
  return block_reduce(own, [](array<float, Count> sums) {
    for (float& sum : sums) sum = LaneGroup<kWarpSize>{}.sum(sum);
    return sums;
  });
}

/// The thread's piece in round `round` of a pass along a row.
__device__ __forceinline__ Piece piece_of(Index round, Index width) {
  return {((round * blockDim.x) + threadIdx.x) * kPieceLanes, width};
}

/// Calls `body(token, stream)` for each of the block's rows.
template <class Body>
__device__ __forceinline__ void each_row(const Extent& extent, const Body& body) {
  for (Index index = blockIdx.x; index < extent.tokens * extent.streams; index += gridDim.x) {
    if (index != blockIdx.x) __syncthreads();  // The last row's sums have been read.
    const Index token = index / extent.streams;
    body(token, index - (token * extent.streams));
  }
}

LaunchShape block_for_each_row(const Extent& extent, int pieces_each) {
  const Index threads = round_up(ceil_div(extent.width, Index{pieces_each} * kPieceLanes), kWarpSize);
  return {lesser(extent.tokens * extent.streams, INT_MAX), static_cast<int>(lesser(threads, kRowThreads))};
}

template <class Access>
__device__ __forceinline__ auto load_batch(const StreamRows& rows, Index token, Index stream, Index first,
                                           Index width) {
  array<typename Access::Raw, kHeldPieces> held;
#pragma unroll
  for (int i = 0; i < kHeldPieces; ++i) held[i] = Access::load(rows, token, stream, piece_of(first + i, width));
  return held;
}

template <class Access>
__global__ void __launch_bounds__(kRowThreads, Access::kTuned ? 2 : 1)
    forward_kernel(const __grid_constant__ GateCall call) {
  using State = Access::State;
  const Index width = call.extent.width;
  const bool fits = width <= Index{blockDim.x} * kHeldPieces * kPieceLanes;
  const auto each_batch = [&](const auto& body) {
#pragma unroll 1
    for (Index first = 0; first * blockDim.x * kPieceLanes < width; first += kHeldPieces) body(first);
  };
  each_row(call.extent, [&](Index token, Index stream) {
    array<typename State::Raw, kHeldPieces> held_x;
    array<typename Access::Raw, kHeldPieces> held_v;
    GateSums own;
    each_batch([&](Index first) {
      held_x = load_batch<State>(call.x, token, stream, first, width);
      const auto held_k = load_batch<Access>(call.k, token, stream, first, width);
      held_v = load_batch<Access>(call.v, token, stream, first, width);
#pragma unroll
      for (int i = 0; i < kHeldPieces; ++i) {
        const Values x = State::floats(held_x[i]);
        const Values k = Access::floats(held_k[i]);
        Values weighted = Access::weights(call.weight, stream, 0, piece_of(first + i, width));
        each_lane([&](int lane) { weighted[lane] *= x[lane]; });
        own = {add_products(own.xx, x, x), add_products(own.kk, k, k), add_products(own.dot, weighted, k), own.vv};
      }
      if (call.inverse_rms == nullptr) return;
#pragma unroll
      for (const auto& v : held_v) own.vv = add_products(own.vv, Access::floats(v), Access::floats(v));
    });
    const Floats<4> totals = block_sums(Floats<4>{own.xx, own.kk, own.dot, own.vv});
    const GateSums sums{totals[0], totals[1], totals[2], totals[3]};
    const GateStatistics row = call.finish(sums);
    if (threadIdx.x == 0) call.save((token * call.extent.streams) + stream, row, sums);
    if (!call.y) return;
    each_batch([&](Index first) {
      if (!fits) {
        held_x = load_batch<State>(call.x, token, stream, first, width);
        held_v = load_batch<Access>(call.v, token, stream, first, width);
      }
#pragma unroll
      for (int i = 0; i < kHeldPieces; ++i) {
        const Values v = Access::floats(Access::again(held_v[i]));
        Values y = State::floats(call.options.add_x ? held_x[i] : typename State::Raw{});
        each_lane([&](int lane) { y[lane] = fmaf(row.gate, v[lane], y[lane]); });
        State::store(call.y, token, stream, piece_of(first + i, width), y);
      }
    });
  });
}

void forward(const GateCall& call, const Target& target) {
  with_access(call.extent.width, call.weight, {call.k, call.v}, {call.x, call.y}, [&]<class Access>(Access) {
    launch<forward_kernel<Access>>(target, block_for_each_row(call.extent, kHeldPieces), call);
  });
}

struct BackwardPlan {
  int threads = 0;
  Index slabs = 0;
  Index parts = 0;       ///< Blocks for each slab, and rows of partial sums.
  int shared_bytes = 0;  ///< 0 if the sums do not fit, and are made in the partial sums themselves.
  Index partial_bytes = 0;
  Index row_sum_bytes = 0;
};

BackwardPlan plan_backward(const Extent& extent, const DeviceInfo& device) {
  constexpr int kBusyThreads = 512;  // On an SM. More only add partial sums.
  constexpr int kOtherSharedBytes = 2048;
  const Index pieces = ceil_div(extent.width, kPieceLanes);
  BackwardPlan plan{.slabs = ceil_div(pieces, kSlabThreads)};
  plan.threads = static_cast<int>(round_up(ceil_div(pieces, plan.slabs), kWarpSize));
  Index blocks_per_sm = ceil_div(kBusyThreads, plan.threads);
  const Index bytes = extent.streams * plan.threads * Index{sizeof(Values)};
  // Loads in flight need some of L1.
  if (const Index fitting = Index{device.shared_bytes_per_sm} * 7 / 8 / (bytes + kOtherSharedBytes); fitting > 0) {
    blocks_per_sm = lesser(blocks_per_sm, fitting);
    plan.shared_bytes = static_cast<int>(bytes);
  }
  plan.parts = lesser(greater(device.sm_count * blocks_per_sm / plan.slabs, 1), extent.tokens);
  plan.partial_bytes = round_up(plan.parts * extent.channels() * Index{sizeof(float)}, kPacketBytes);
  if (plan.slabs > 1) plan.row_sum_bytes = extent.tokens * extent.streams * Index{sizeof(GateGradientSums)};
  return plan;
}

Index workspace_bytes(const Extent& extent, const Target& target) {
  const BackwardPlan plan = plan_backward(extent, target.device);
  return plan.partial_bytes + plan.row_sum_bytes;
}

__global__ void __launch_bounds__(kRowThreads)
    row_sums_kernel(const __grid_constant__ GateGradientCall call, GateGradientSums* row_sums) {
  each_row(call.extent, [&](Index token, Index stream) {
    Floats<2> own{};
#pragma unroll 1
    for (Index round = 0; piece_of(round, call.extent.width).exists(); ++round) {
      const auto load = [&](const StreamRows& rows) {
        return AnyLayout::floats(AnyLayout::load(rows, token, stream, piece_of(round, call.extent.width)));
      };
      const Values v = load(call.v);
      own[0] = add_products(own[0], load(call.grad_y), v);
      if (call.grad_normed) own[1] = add_products(own[1], load(call.grad_normed), v);
    }
    const Floats<2> totals = block_sums(own);
    if (threadIdx.x == 0) row_sums[(token * call.extent.streams) + stream] = {totals[0], totals[1]};
  });
}

/// Sums over the block with one barrier a call: calls alternate between two sets of slots, and a set is written
/// again only after the next call's barrier, which all its readers have reached.
class RowSummer {
 public:
  __device__ __forceinline__ GateGradientSums operator()(const GateGradientSums& own, bool both) {
    __shared__ array<array<float2, kWarpSize>, 2> sets;
    const auto across_warp = [&](float direct, float normed) {
      return float2{LaneGroup<kWarpSize>{}.sum(direct), both ? LaneGroup<kWarpSize>{}.sum(normed) : 0.0F};
    };
    auto& slots = sets[set_ ^= 1U];
    float2 sums = across_warp(own.direct, own.normed);
    if (lane_index() == 0) slots[warp_index()] = sums;
    __syncthreads();
    sums = lane_index() * kWarpSize < blockDim.x ? slots[lane_index()] : float2{};
    sums = across_warp(sums.x, sums.y);
    return {sums.x, sums.y};
  }

 private:
  unsigned set_ = 0;
};

/// A thread's sums for the weight's gradient, for each stream. No other thread touches them.
class WeightSums {
  using Sums = Packet<float, kPieceLanes>;

 public:
  __device__ __forceinline__ WeightSums(bool in_shared, uint4* shared, const StreamRows& partials, Index part,
                                        const Piece& piece)
      : in_shared_(in_shared), shared_(shared), partials_(partials), part_(part), piece_(piece) {}

  [[nodiscard]] __device__ __forceinline__ Values get(int stream) const {
    if (!in_shared_) return piece_.exists() ? get_partial(stream) : Values{};
    return Sums{{slot(stream, 0), slot(stream, 1)}}.floats();
  }

  __device__ __forceinline__ void set(int stream, const Values& values) const {
    if (!in_shared_) {
      set_partial(stream, values);
    } else {
      const Sums sums = Sums::rounded(values);
      slot(stream, 0) = sums.chunks[0];
      slot(stream, 1) = sums.chunks[1];
    }
  }

  __device__ __forceinline__ void set_partial(int stream, const Values& values) const {
    if (piece_.exists()) store(row(stream), piece_.slice(), values);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint4& slot(int stream, int chunk) const {
    return shared_[(((stream * Sums::kChunks) + chunk) * blockDim.x) + threadIdx.x];
  }
  [[nodiscard]] __device__ __forceinline__ float* row(int stream) const {
    return static_cast<float*>(partials_.data) + partials_.offset(part_, stream);
  }
  [[nodiscard]] __device__ __forceinline__ Values get_partial(int stream) const {
    return Sums::gather(row(stream), 1, piece_.slice()).floats();
  }

  bool in_shared_;
  uint4* shared_;
  const StreamRows& partials_;
  Index part_;
  Piece piece_;
};

template <class Access, bool Normed>
__device__ __forceinline__ void prefetch_row(const GateGradientCall& call, Index token, int stream,
                                             const Piece& piece) {
  if (token >= call.extent.tokens) return;
  Access::State::prefetch(call.grad_y, token, stream, piece);
  if (Normed) Access::prefetch(call.grad_normed, token, stream, piece);
  if (stream == 0) Access::prefetch(call.v, token, 0, piece);
  Access::State::prefetch(call.x, token, stream, piece);
  Access::prefetch(call.k, token, stream, piece);
  if (threadIdx.x != 0) return;
  const Index index = (token * call.extent.streams) + stream;
  prefetch_to_l2(call.statistics + index);
  if (Normed) prefetch_to_l2(call.inverse_rms + index);
}

struct Place {
  Index token;
  int stream;
  Piece piece;
  Index token_step;  ///< To the block's next token.
};

/// Writes one row's gradients of x and k, and adds to those of v and the weight. Stream 0 loads `raw_v`.
template <class Access, bool Normed>
__device__ __forceinline__ void row_gradients(const GateGradientCall& call, const Place& place,
                                              const GateGradientSums* row_sums, RowSummer& sum_row,
                                              typename Access::Raw& raw_v, Values& grad_v,
                                              const WeightSums& weight_sums) {
  using State = Access::State;
  const auto& [token, stream, piece, token_step] = place;
  const Index index = (token * call.extent.streams) + stream;
  if (stream == 0) raw_v = Access::load(call.v, token, 0, piece);
  const auto raw_grad_y = State::load(call.grad_y, token, stream, piece);
  const auto raw_normed = Normed ? Access::load(call.grad_normed, token, stream, piece) : typename Access::Raw{};
  const GateStatistics statistics = call.statistics[index];
  const float inverse_rms = Normed ? call.inverse_rms[index] : 0;
  const auto raw_x = State::load(call.x, token, stream, piece);
  const auto raw_k = Access::load(call.k, token, stream, piece);
  const Values weight = Access::weights(call.weight, stream, 0, piece);
  const bool last = stream + 1 == call.extent.streams;
  prefetch_row<Access, Normed>(call, last ? token + token_step : token, last ? 0 : stream + 1, piece);

  GateGradientSums sums{add_products(0, State::floats(raw_grad_y), Access::floats(raw_v))};
  if (Normed) sums.normed = add_products(0, Access::floats(raw_normed), Access::floats(raw_v));
  sums = row_sums != nullptr ? row_sums[index] : sum_row(sums, Normed);
  const GateFactors row = call.factors(statistics, inverse_rms, sums);

  if (Normed) {
    const Values grad_normed = Access::floats(Access::again(raw_normed));
    const Values v = Access::floats(Access::again(raw_v));
    each_lane([&](int lane) { grad_v[lane] = row.add_norm_to_grad_v(grad_v[lane], grad_normed[lane], v[lane]); });
  }
  const Values upstream = State::floats(State::again(raw_grad_y));
  const Values x = State::floats(raw_x);
  const Values k = Access::floats(raw_k);
  Values out;
  each_lane([&](int lane) {
    grad_v[lane] = fmaf(row.gate, upstream[lane], grad_v[lane]);
    out[lane] = row.grad_x(call.options.add_x ? upstream[lane] : 0, x[lane], k[lane], weight[lane]);
  });
  State::store(call.grad_x, token, stream, piece, out);
  each_lane([&](int lane) { out[lane] = row.grad_k(x[lane], k[lane], weight[lane]); });
  Access::store(call.grad_k, token, stream, piece, out);
  out = weight_sums.get(stream);
  each_lane([&](int lane) { out[lane] = row.add_to_grad_weight(out[lane], x[lane], k[lane]); });
  weight_sums.set(stream, out);
}

// `Normed` says whether there is a grad_normed. As an argument it would make the kernel spill, which costs 4%. Only
// the AnyLayout kernel can do without shared memory.
template <class Access, bool Normed>
__global__ void __launch_bounds__(kSlabThreads)
    backward_kernel(const __grid_constant__ GateGradientCall call, const __grid_constant__ BackwardPlan plan,
                    const __grid_constant__ StreamRows partials, const GateGradientSums* row_sums) {
  extern __shared__ uint4 shared_sums[];  // NOLINT(*-avoid-c-arrays): CUDA's only spelling.
  const auto streams = static_cast<int>(call.extent.streams);
  const auto slabs = static_cast<unsigned>(plan.slabs);
  const Index part = blockIdx.x / slabs;
  const Piece piece = piece_of(blockIdx.x % slabs, call.extent.width);
  const bool in_shared = Access::kTuned || plan.shared_bytes > 0;
  const WeightSums weight_sums(in_shared, shared_sums, partials, part, piece);
#pragma unroll 1
  for (int stream = 0; stream < streams; ++stream) weight_sums.set(stream, {});
  RowSummer sum_row;

  for (Index token = part; token < call.extent.tokens; token += plan.parts) {
    typename Access::Raw raw_v{};  // Loaded here, it would be waited for on its own.
    Values grad_v{};
#pragma unroll 1
    for (int stream = 0; stream < streams; ++stream) {
      row_gradients<Access, Normed>(call, {token, stream, piece, plan.parts}, row_sums, sum_row, raw_v, grad_v,
                                    weight_sums);
    }
    Access::store(call.grad_v, token, 0, piece, grad_v);
  }
#pragma unroll 1
  for (int stream = 0; in_shared && stream < streams; ++stream)
    weight_sums.set_partial(stream, weight_sums.get(stream));
}

void backward(const GateGradientCall& call, const Target& target) {
  const Extent extent = call.extent;
  const BackwardPlan plan = plan_backward(extent, target.device);
  GateGradientSums* row_sums = nullptr;
  if (plan.row_sum_bytes > 0) {
    row_sums = reinterpret_cast<GateGradientSums*>(static_cast<char*>(call.workspace) + plan.partial_bytes);
    launch<row_sums_kernel>(target, block_for_each_row(extent, 4), call, row_sums);
  }
  const auto run = [&]<class Access>(Access) {
    const LaunchShape shape{plan.parts * plan.slabs, plan.threads, plan.shared_bytes};
    const StreamRows partials{call.workspace, extent.channels(), extent.width};
    if (call.grad_normed) {
      launch<backward_kernel<Access, true>>(target, shape, call, plan, partials, row_sums);
    } else {
      launch<backward_kernel<Access, false>>(target, shape, call, plan, partials, row_sums);
    }
  };
  if (plan.shared_bytes == 0) {
    run(AnyLayout{});
  } else {
    with_access(extent.width, call.weight, {call.k, call.v, call.grad_normed, call.grad_k, call.grad_v},
                {call.x, call.grad_y, call.grad_x}, run);
  }
  launch_column_sum(target, static_cast<float*>(call.workspace), plan.parts, extent.channels(),
                    {call.grad_weight, 1});
}

}  // namespace

const GateKernels kGateCuda{forward, workspace_bytes, backward};

}  // namespace warpsmith::engram
