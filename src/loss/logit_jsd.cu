#include "device/elementwise.cuh"
#include "device/exp_sum.cuh"
#include "device/row_kernels.cuh"
#include "loss/logit_jsd.hpp"

namespace warpsmith {
namespace {

// The student's logits and the teacher's.
template <class T>
using Logits = Inputs<kLanesOf<T>, T, T>;

template <class Values>
__device__ __forceinline__ Values tempered(const LogitJsdCall& call, Values values) {
#pragma unroll
  for (auto& side : values) {
#pragma unroll
    for (float& logit : side) logit = call.tempered(logit);
  }
  return values;
}

template <class T>
__device__ __forceinline__ Floats<kLanesOf<T>> gradients(const LogitJsdCall& call, const LogitJsdRow& row,
                                                         float factor, const typename Logits<T>::Values& values) {
  auto z = tempered(call, values);
  with_jsd_measure(call.inputs.divergence.measure, [&](auto measure) {
#pragma unroll
    for (int lane = 0; lane < kLanesOf<T>; ++lane) {
      z[0][lane] = factor * call.gradient<T>(measure, row, z[0][lane], z[1][lane]);
    }
  });
  return z[0];
}

// Finds both softmaxes, then the loss and the sum of the slopes, and then writes the gradient.
template <class T>
struct WholeRows : RowOp<T> {
  using RowOp<T>::kLanes;
  using typename RowOp<T>::Columns;
  using In = Logits<T>;
  struct Stat {
    ExpSum student;
    ExpSum teacher;

    template <class Group>
    [[nodiscard]] __device__ __forceinline__ Stat across(const Group& lanes) const {
      return {student.across(lanes), teacher.across(lanes)};
    }
  };
  using SecondStat = SumPair;
  struct Row {
    bool kept;
    float factor;
    LogitJsdRow statistics;
    T* out;
  };

  In inputs;
  LogitJsdCall call;

  [[nodiscard]] __device__ __forceinline__ Row begin_row(Index index) const {
    return {call.inputs.mask.keeps(index), call.factor()};
  }

  __device__ __forceinline__ void accumulate(Stat& stat, const Row& /*row*/, const Columns& /*columns*/,
                                             const In::Values& values, const Slice<kLanes>& slice) const {
    auto z = tempered(call, values);
    slice.mask(-INFINITY, z[0], z[1]);
    stat.student.add(z[0]);
    stat.teacher.add(z[1]);
  }

  __device__ __forceinline__ void finish(Row& row, const Stat& stat, Index /*index*/, bool /*leads*/) const {
    row.statistics = {{stat.student.max, logf(stat.student.sum)}, {stat.teacher.max, logf(stat.teacher.sum)}};
  }

  __device__ __forceinline__ void accumulate(SumPair& sums, const Row& row, const Columns& /*columns*/,
                                             const In::Values& values, const Slice<kLanes>& slice) const {
    if (!row.kept) return;
    auto z = tempered(call, values);
    slice.mask(-INFINITY, z[0], z[1]);
    SumPair packet;
    with_jsd_measure(call.inputs.divergence.measure, [&](auto measure) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const DivergenceTerm term = call.term<T>(measure, row.statistics, z[0][lane], z[1][lane]);
        packet = {packet.first + term.value, packet.second + term.slope};
      }
    });
    sums += packet;
  }

  __device__ __forceinline__ void finish(Row& row, const SumPair& sums, Index index, bool leads) const {
    row.statistics.slope_sum = sums.second;
    row.out = row_start<T>(call.grad_student, index);
    if (!leads) return;
    call.statistics_of(index) = row.statistics;
    call.row_loss.at<float>(index) = sums.first;
  }

  __device__ __forceinline__ void emit(const Row& row, const Columns& /*columns*/, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    if (!call.grad_student) return;
    store_leader(row.out, slice,
                 row.kept ? gradients<T>(call, row.statistics, row.factor, values) : Floats<kLanes>{});
  }
};

template <class T>
struct Band {
  using In = Logits<T>;

  In inputs;
  LogitJsdCall call;

  __device__ __forceinline__ void emit(Index row, const In::Values& values, const Slice<In::kLanes>& slice) const {
    const LogitJsdRow statistics = call.statistics_of(row);
    Floats<In::kLanes> out{};
    if (call.inputs.mask.keeps(row)) out = gradients<T>(call, statistics, call.factor(), values);
    store(row_start<T>(call.grad_student, row), slice, out);
  }
};

template <int MaxCluster>
void rows(const LogitJsdCall& call, const Target& target) {
  const Rows& student = call.inputs.own;
  const Frame frame = Frame::of(call.grad_student ? call.grad_student : student);
  with_float_type(student.dtype, [&]<class T>(T) {
    plan_row_launch(target.device, MaxCluster, WholeRows<T>{.call = call}, frame, student,
                    call.inputs.other)(target);
  });
}

void columns(const LogitJsdCall& call, const Target& target) {
  with_float_type(call.grad_student.dtype, [&]<class T>(T) {
    launch_elementwise(target, Band<T>{.call = call}, call.grad_student, call.inputs.own, call.inputs.other);
  });
}

}  // namespace

const LogitJsdKernels kLogitJsdCuda{rows<1>, columns};
const LogitJsdKernels kLogitJsdSm90{rows<kMaxClusterSize>, columns};

}  // namespace warpsmith
