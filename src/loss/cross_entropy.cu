#include <cuda/std/bit>

#include "device/row_kernels.cuh"
#include "device/total.cuh"
#include "loss/cross_entropy.hpp"
#include "loss/exponentials.hpp"
#include "loss/online_softmax.cuh"

namespace warpsmith {
namespace {

// The lane of a slice that holds `target`, or -1.
template <int Lanes>
__device__ __forceinline__ int lane_of(Index target, const Slice<Lanes>& slice) {
  const auto lane = static_cast<std::uint64_t>(target) - static_cast<std::uint64_t>(slice.column);
  return lane < Lanes ? static_cast<int>(lane) : -1;
}

enum class Pass : std::uint8_t { kForward, kForwardAndGradient, kBackward };

// Full adds the soft cap, label smoothing and the argmax, which the common case does not pay for.
template <class T, bool Full, Pass Which>
struct CrossEntropy : RowOp<T> {
  using RowOp<T>::kLanes;
  static constexpr bool kReduces = Which != Pass::kBackward;
  static constexpr bool kWritesRows = Which != Pass::kForward;
  static constexpr int kColumnInputs = 1;
  // With no class weights to hold, registers are left for twice the threads or for twice the columns.
  static constexpr int kResidentThreads = (Full || !kWritesRows ? 1 : 2) * kRowBlockThreads;
  static constexpr int kThreadColumns = (Full || kWritesRows ? 1 : 2) * kRegisterColumns;
  using In = Inputs<kLanes, T>;
  using Stat = std::conditional_t<Full, FullSoftmaxStat, SoftmaxStat>;
  struct Row {
    RowLabel label;
    float upstream;
    RowSummary saved;
    RowGradient gradient;
    T* out;
  };
  struct Columns {
    Floats<kLanes> weights;
  };

  In inputs;
  CrossEntropyCall call;

  [[nodiscard]] __device__ __forceinline__ bool smooths() const { return Full && call.setting.smoothing > 0; }
  [[nodiscard]] __device__ __forceinline__ bool caps() const { return Full && call.setting.softcap > 0; }

  [[nodiscard]] __device__ __forceinline__ Floats<kLanes> capped(Floats<kLanes> logits) const {
    if (caps()) {
#pragma unroll
      for (float& logit : logits) logit = call.setting.cap(logit);
    }
    return logits;
  }

  [[nodiscard]] __device__ __forceinline__ Row begin_row(Index index) const {
    Row row{.label = call.setting.label(index)};
    if constexpr (kWritesRows) row.upstream = load_float_or(call.upstream, index, 1.0F);
    if constexpr (!kReduces) row.saved = call.saved_summary(index, row.label.target);
    return row;
  }

  [[nodiscard]] __device__ __forceinline__ Vector column_input(int /*index*/) const {
    return smooths() ? call.setting.class_weight : Vector{};
  }

  [[nodiscard]] __device__ __forceinline__ Columns begin_columns(Floats<kLanes> weights) const {
    if (!column_input(0)) weights.fill(1.0F);
    return {weights};
  }

  __device__ __forceinline__ void accumulate(Stat& stat, const Row& row, const Columns& columns,
                                             const In::Values& values, const Slice<kLanes>& slice) const {
    Floats<kLanes> z = capped(values[0]);
    slice.mask(-INFINITY, z);  // After the cap, which would turn -inf into a logit that carries probability.
    if constexpr (Full) {
      const Stat before = stat;
      add(stat.softmax, row, z, slice);
      const float max = stat.softmax.max;
      if (max > before.softmax.max) {
#pragma unroll
        for (int lane = kLanes - 1; lane >= 0; --lane)
          stat.argmax = z[lane] == max ? slice.column + lane : stat.argmax;
      }
      if (!smooths()) return;
      stat.spread = before.spread_from(max);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!slice.has(lane)) continue;
        stat.spread += columns.weights[lane] * (max - z[lane]);
        stat.weight += columns.weights[lane];
      }
    } else {
      add(stat, row, z, slice);
    }
  }

  static __device__ __forceinline__ void add(SoftmaxStat& stat, const Row& row, const Floats<kLanes>& z,
                                             const Slice<kLanes>& slice) {
    stat.add(z);
    // The gradient may overwrite the logits, so the target's must be taken as it goes by.
    if (const int picked = lane_of(row.label.target, slice); kWritesRows && picked >= 0) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) stat.picked = lane == picked ? z[lane] : stat.picked;
    }
  }

  __device__ __forceinline__ void finish(Row& row, const Stat& stat, Index index, bool leads) const {
    RowSummary summary = kReduces ? stat.summary() : row.saved;
    if (!kWritesRows && leads) summary.picked = call.picked(index, row.label.target);
    if (kReduces && leads) call.write_row(index, row.label, summary);
    if constexpr (kWritesRows) {
      row.gradient = RowLoss(call.setting, row.label, summary).gradient(row.upstream);
      row.out = row_start<T>(call.grad_logits, index);
    }
  }

  __device__ __forceinline__ void emit(const Row& row, const Columns& columns, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    store(row.out, slice, gradient_of(row.label.target, row.gradient, columns, values[0], slice));
  }

  [[nodiscard]] __device__ __forceinline__ Floats<kLanes> gradient_of(Index target, const RowGradient& gradient,
                                                                      const Columns& columns,
                                                                      const Floats<kLanes>& logits,
                                                                      const Slice<kLanes>& slice) const {
    Floats<kLanes> out{};
    if (target != call.setting.ignore_index) {
      const Floats<kLanes> z = capped(logits);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        // Never fused with what follows, so every kernel has the same bits.
        out[lane] = __fmul_rn(gradient.probability, fast_exp(z[lane] - gradient.max));
      }
      if (const int picked = lane_of(target, slice); picked >= 0) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) out[lane] -= lane == picked ? gradient.picked : 0.0F;
      }
      if (smooths()) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) out[lane] -= gradient.smoothing * columns.weights[lane];
      }
      if (caps()) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) out[lane] *= call.setting.cap_slope(z[lane]);
      }
    }
    return out;
  }
};

constexpr int kJoinedThreads = 256;
constexpr int kJoinedRounds = 4;
constexpr Index kJoinedBelowPackets = 64;

// The backward pass on narrow rows that do not end on packets. A thread works out one row's factors, and the block
// then takes its rows as one long one, in whole packets.
template <class T>
__global__ void __launch_bounds__(kJoinedThreads)
    joined_rows(const __grid_constant__ CrossEntropy<T, false, Pass::kBackward> op, const int block_rows) {
  constexpr int kLanes = kLanesOf<T>;
  __shared__ cuda::std::array<Index, kJoinedThreads> targets;
  __shared__ cuda::std::array<float4, kJoinedThreads> factors;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto width = static_cast<int>(op.call.logits.width);
  const Index first_row = Index{blockIdx.x} * block_rows;
  const auto rows = static_cast<int>(min(op.call.logits.count - first_row, Index{block_rows}));
  const auto start = [&](int round) { return ((round * kJoinedThreads) + thread) * kLanes; };
  const auto slice = [&](int round) { return Slice<kLanes>::at(start(round), Index{rows} * width); };

  const RowReader<T, kLanes> logits{row_start<T>(op.call.logits, first_row), 1, true, false};
  cuda::std::array<Packet<T, kLanes>, kJoinedRounds> packets;
#pragma unroll
  for (int round = 0; round < kJoinedRounds; ++round) {
    if (start(round) < rows * width) packets[round] = logits.load(slice(round));
  }
  if (thread < rows) {
    auto row = op.begin_row(first_row + thread);
    op.finish(row, {}, first_row + thread, false);
    targets[thread] = row.label.target;
    factors[thread] = cuda::std::bit_cast<float4>(row.gradient);
  }
  __syncthreads();

#pragma unroll
  for (int round = 0; round < kJoinedRounds; ++round) {
    if (start(round) >= rows * width) break;
    const auto as_part_of = [&](int row) {
      return op.gradient_of(targets[row], cuda::std::bit_cast<RowGradient>(factors[row]), {},
                            packets[round].floats(), {start(round) - (row * width), 0});
    };
    const int row = start(round) / width;
    const int left = ((row + 1) * width) - start(round);
    Floats<kLanes> out = as_part_of(row);
    if (left < kLanes && row + 1 < rows) {
      const Floats<kLanes> next = as_part_of(row + 1);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) out[lane] = lane < left ? out[lane] : next[lane];
    }
    store(row_start<T>(op.call.grad_logits, first_row), slice(round), out);
  }
}

// Returns whether the call suits that kernel.
template <class T>
bool launch_joined_rows(const CrossEntropyCall& call, const Target& target) {
  constexpr Index kLanes = kLanesOf<T>;
  const auto joins = [](const Rows& rows) {
    return rows.dense() && reinterpret_cast<std::uintptr_t>(rows.data) % kPacketBytes == 0;
  };
  const Index width = call.logits.width;
  const bool narrow_and_odd = width > kLanes && width < kJoinedBelowPackets * kLanes && width % kLanes != 0;
  if (!narrow_and_odd || !joins(call.logits) || !joins(call.grad_logits)) return false;
  // A multiple of the lanes, so that each block starts on a packet.
  const Index block_rows = std::min<Index>(Index{kJoinedRounds} * kJoinedThreads / width * kLanes, kJoinedThreads);
  launch<joined_rows<T>>(target, {ceil_div(call.logits.count, block_rows), kJoinedThreads},
                         CrossEntropy<T, false, Pass::kBackward>{.call = call}, static_cast<int>(block_rows));
  return true;
}

template <Pass Which>
void run(const CrossEntropyCall& call, const Target& target, int max_cluster_size) {
  const Frame frame = Which == Pass::kForward ? Frame::of_dense(call.logits) : Frame::of(call.grad_logits);
  const auto launch_op = [&](const auto& op) {
    plan_row_launch(target.device, max_cluster_size, op, frame, call.logits)(target);
  };
  with_float_type(call.logits.dtype, [&]<class T>(T) {
    if (call.setting.softcap > 0 || call.setting.smoothing > 0 || call.predicted || call.terms.accuracy) {
      launch_op(CrossEntropy<T, true, Which>{.call = call});
    } else if (Which != Pass::kBackward || !launch_joined_rows<T>(call, target)) {
      launch_op(CrossEntropy<T, false, Which>{.call = call});
    }
  });
}

template <int MaxCluster>
void forward(const CrossEntropyCall& call, const Target& target) {
  if (call.grad_logits) {
    run<Pass::kForwardAndGradient>(call, target, MaxCluster);
  } else {
    run<Pass::kForward>(call, target, MaxCluster);
  }
}

void backward(const CrossEntropyCall& call, const Target& target) { run<Pass::kBackward>(call, target, 1); }

template <class Call>
void total(const Call& call, const Target& target) {
  launch_total(target, call, call.count(), call.workspace, kCrossEntropyWorkspaceBytes);
}

}  // namespace

const CrossEntropyKernels kCrossEntropyCuda{total<TotalsCall>, forward<1>, total<ReduceCall>, backward,
                                            finish_exponentials_on_gpu};
const CrossEntropyKernels kCrossEntropySm90{total<TotalsCall>, forward<kMaxClusterSize>, total<ReduceCall>,
                                            backward, finish_exponentials_on_gpu};

}  // namespace warpsmith
