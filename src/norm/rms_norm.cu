#include "device/column_sum.hpp"
#include "device/row_kernels.cuh"
#include "norm/rms_norm.hpp"

namespace warpsmith {
namespace {

template <class S, class Weights>
__device__ __forceinline__ Weights gains_of(Weights weights, const RmsNormRounding<S>& rounding, bool has_weight) {
#pragma unroll
  for (float& weight : weights) weight = has_weight ? rounding.gain(weight) : 1.0F;
  return weights;
}

// T is the type of x and y, S that of the row that is normalised.
template <class T, class S, bool Adds>
struct Forward : RowOp<T> {
  using RowOp<T>::kLanes;
  static constexpr int kColumnInputs = 1;
  using In = std::conditional_t<Adds, Inputs<kLanes, T, S>, Inputs<kLanes, T>>;
  using Stat = Sum;
  struct Row {
    T* y;
    S* sum;
    float rstd;
  };
  struct Columns {
    Floats<kLanes> gains;
  };

  In inputs;
  RmsNormForwardCall call;
  RmsNormRounding<S> rounding;
  float inverse_width;

  static __device__ __forceinline__ Floats<kLanes> input(const In::Values& values) {
    Floats<kLanes> row = values[0];
    if constexpr (Adds) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) row[lane] = round_to<S>(row[lane] + values[1][lane]);
    }
    return row;
  }

  [[nodiscard]] __device__ __forceinline__ Vector column_input(int /*index*/) const { return call.weight; }

  [[nodiscard]] __device__ __forceinline__ Columns begin_columns(const Floats<kLanes>& weights) const {
    return {gains_of(weights, rounding, static_cast<bool>(call.weight))};
  }

  __device__ __forceinline__ void accumulate(Sum& squares, const Row& /*row*/, const Columns& /*columns*/,
                                             const In::Values& values, const Slice<kLanes>& slice) const {
    Floats<kLanes> x = input(values);
    slice.mask(0.0F, x);
    float packet = 0.0F;
#pragma unroll
    for (const float value : x) packet += value * value;
    squares.value += packet;
  }

  __device__ __forceinline__ void finish(Row& row, const Sum& squares, Index index, bool /*leads*/) const {
    row.rstd = rounding.rstd(squares.value * inverse_width);
    row.y = row_start<T>(call.y, index);
    if constexpr (Adds) row.sum = row_start<S>(call.sum, index);
  }

  __device__ __forceinline__ void emit(const Row& row, const Columns& columns, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    Floats<kLanes> x = input(values);
    if constexpr (Adds) store(row.sum, slice, x);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = rounding.weighed(x[lane] * row.rstd) * columns.gains[lane];
    store_leader(row.y, slice, x);
  }
};

// The inputs are the normalised row, grad_y and, if Adds, grad_sum.
template <class T, class S, bool Adds>
struct Backward : RowOp<T> {
  using RowOp<T>::kLanes;
  static constexpr int kColumnInputs = 1;
  static constexpr int kColumnSums = 1;
  using In = std::conditional_t<Adds, Inputs<kLanes, S, T, S>, Inputs<kLanes, S, T>>;
  using Stat = SumPair;  // Of x², and of grad_y · gain · x.
  struct Row {
    float rstd;
    float projection;
    T* grad_x;
    S* grad_residual;
  };
  struct Columns {
    Floats<kLanes> gains;
    array<Floats<kLanes>, kColumnSums> sums;
  };

  In inputs;
  RmsNormBackwardCall call;
  RmsNormRounding<S> rounding;
  float inverse_width;
  float* partial_sums;

  [[nodiscard]] __device__ __forceinline__ Vector column_input(int /*index*/) const { return call.weight; }

  [[nodiscard]] __device__ __forceinline__ Columns begin_columns(const Floats<kLanes>& weights) const {
    return {gains_of(weights, rounding, static_cast<bool>(call.weight)), {}};
  }

  __device__ __forceinline__ void accumulate(Stat& stat, const Row& /*row*/, const Columns& columns,
                                             const In::Values& values, const Slice<kLanes>& slice) const {
    Floats<kLanes> x = values[0];
    Floats<kLanes> grad_y = values[1];
    slice.mask(0.0F, x, grad_y);
    Stat packet;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      packet.first += x[lane] * x[lane];
      packet.second += grad_y[lane] * columns.gains[lane] * x[lane];
    }
    stat += packet;
  }

  __device__ __forceinline__ void finish(Row& row, const Stat& stat, Index index, bool /*leads*/) const {
    row.rstd = rounding.rstd(stat.first * inverse_width);
    row.projection = stat.second * row.rstd * inverse_width;
    row.grad_x = row_start<T>(call.grad_x, index);
    if constexpr (!std::is_same_v<T, S>) row.grad_residual = row_start<S>(call.grad_residual, index);
  }

  __device__ __forceinline__ void emit(const Row& row, Columns& columns, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    Floats<kLanes> gradient;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float normalised = values[0][lane] * row.rstd;
      const float grad_y = values[1][lane];
      columns.sums[0][lane] += grad_y * rounding.weighed(normalised);
      gradient[lane] = row.rstd * ((grad_y * columns.gains[lane]) - (normalised * row.projection));
      if constexpr (Adds) gradient[lane] += values[2][lane];
    }
    store_leader(row.grad_x, slice, gradient);
    if constexpr (!std::is_same_v<T, S>) store(row.grad_residual, slice, gradient);
  }
};

template <int MaxCluster>
void forward(const RmsNormForwardCall& call, const Target& target) {
  const auto run = [&]<class Op>(Op op, const auto&... inputs) {
    op = Op{.call = call, .rounding = {call.options}, .inverse_width = inverse_width(call.x)};
    plan_row_launch(target.device, MaxCluster, op, Frame::of(call.y), inputs...)(target);
  };
  with_float_types(call.x.dtype, call.adds ? call.sum.dtype : call.x.dtype, [&]<class T, class S>(T, S) {
    if (call.adds) {
      run(Forward<T, S, true>{}, call.x, call.residual);
    } else {
      run(Forward<T, T, false>{}, call.x);
    }
  });
}

// Calls `body` with the RowLaunch of the backward pass.
template <int MaxCluster, class Body>
void plan_backward(const RmsNormBackwardCall& call, const Target& target, const Body& body) {
  const auto plan = [&]<class Op>(Op op, const auto&... inputs) {
    op = Op{.call = call,
            .rounding = {call.options},
            .inverse_width = inverse_width(call.input),
            .partial_sums = call.grad_weight ? static_cast<float*>(call.workspace) : nullptr};
    body(plan_row_launch(target.device, MaxCluster, op, Frame::of(call.grad_x), inputs...));
  };
  with_float_types(call.grad_y.dtype, call.input.dtype, [&]<class T, class S>(T, S) {
    if (call.grad_sum) {
      plan(Backward<T, S, true>{}, call.input, call.grad_y, call.grad_sum);
    } else {
      plan(Backward<T, S, false>{}, call.input, call.grad_y);
    }
  });
}

template <int MaxCluster>
Index workspace_bytes(const RmsNormBackwardCall& call, const Target& target) {
  Index bytes = 0;
  plan_backward<MaxCluster>(call, target, [&](const auto& rows) { bytes = rows.partial_sum_bytes(); });
  return call.grad_weight ? bytes : 0;
}

template <int MaxCluster>
void backward(const RmsNormBackwardCall& call, const Target& target) {
  plan_backward<MaxCluster>(call, target, [&](const auto& rows) {
    rows(target);
    if (call.grad_weight) {
      launch_column_sum(target, rows.op.partial_sums, rows.plan.clusters, call.input.width, call.grad_weight);
    }
  });
}

}  // namespace

const RmsNormKernels kRmsNormCuda{forward<1>, workspace_bytes<1>, backward<1>};
const RmsNormKernels kRmsNormSm90{forward<kMaxClusterSize>, workspace_bytes<kMaxClusterSize>,
                                  backward<kMaxClusterSize>};

}  // namespace warpsmith
