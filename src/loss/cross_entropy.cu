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
    Floats<kLanes> out{};
    if (row.label.target != call.setting.ignore_index) {
      const RowGradient& gradient = row.gradient;
      const Floats<kLanes> z = capped(values[0]);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) out[lane] = gradient.probability * fast_exp(z[lane] - gradient.max);
      if (const int picked = lane_of(row.label.target, slice); picked >= 0) {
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
    store_leader(row.out, slice, out);
  }
};

template <Pass Which>
void run(const CrossEntropyCall& call, const Target& target, int max_cluster_size) {
  const Frame frame = Which == Pass::kForward ? Frame::of_dense(call.logits) : Frame::of(call.grad_logits);
  const auto launch_op = [&](const auto& op) {
    plan_row_launch(target.device, max_cluster_size, op, frame, call.logits)(target);
  };
  with_float_type(call.logits.dtype, [&]<class T>(T) {
    if (call.setting.softcap > 0 || call.setting.smoothing > 0 || call.predicted || call.terms.accuracy) {
      launch_op(CrossEntropy<T, true, Which>{.call = call});
    } else {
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
