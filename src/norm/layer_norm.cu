#include "device/column_sum.hpp"
#include "device/row_kernels.cuh"
#include "formats/fast_math.hpp"
#include "norm/layer_norm.hpp"

namespace warpsmith {
namespace {

// A row's mean and deviation, from the sums of x - mean and of its square. The first pass takes the mean as 0,
// which is exact enough unless the row's offset is larger than its spread. Only such a row needs a second.
template <class T>
struct Moments {
  float mean = 0.0F;
  float rstd = 0.0F;
  bool settled = false;

  __device__ __forceinline__ void centre(Floats<kLanesOf<T>>& x) const {
#pragma unroll
    for (float& value : x) value -= mean;
  }

  static __device__ __forceinline__ void add(SumPair& sums, const Floats<kLanesOf<T>>& x) {
    SumPair packet{x[0], x[0] * x[0]};
#pragma unroll
    for (int lane = 1; lane < kLanesOf<T>; ++lane)
      packet = {packet.first + x[lane], packet.second + (x[lane] * x[lane])};
    sums += packet;
  }

  // Returns how far the mean moved.
  __device__ __forceinline__ float finish(const SumPair& sums, float inverse_width, float eps) {
    constexpr float kMostCancelled = std::is_same_v<T, float> ? 1 : 8;  // In variances.
    const float step = sums.first * inverse_width;
    const float variance = (sums.second * inverse_width) - (step * step);
    mean += step;
    rstd = reciprocal_sqrt((variance < 0.0F ? 0.0F : variance) + eps);
    settled = step * step <= kMostCancelled * variance;
    return step;
  }
};

template <class Weights>
__device__ __forceinline__ Weights or_ones(Weights weights, const Vector& weight) {
  if (!weight) weights.fill(1.0F);
  return weights;
}

template <class T>
struct Forward : RowOp<T> {
  using RowOp<T>::kLanes;
  static constexpr int kColumnInputs = 2;
  using In = Inputs<kLanes, T>;
  using Stat = SumPair;
  using SecondStat = Stat;
  struct Row : Moments<T> {
    T* y;
  };
  struct Columns {
    Floats<kLanes> weights;
    Floats<kLanes> biases;
  };

  In inputs;
  LayerNormForwardCall call;
  float inverse_width;

  [[nodiscard]] __device__ __forceinline__ Vector column_input(int index) const {
    return index == 0 ? call.weight : call.bias;
  }

  [[nodiscard]] __device__ __forceinline__ Columns begin_columns(const Floats<kLanes>& weights,
                                                                 const Floats<kLanes>& biases) const {
    return {or_ones(weights, call.weight), biases};
  }

  __device__ __forceinline__ void accumulate(Stat& stat, const Row& row, const Columns& /*columns*/,
                                             In::Values values, const Slice<kLanes>& slice) const {
    row.centre(values[0]);
    slice.mask(0.0F, values[0]);
    row.add(stat, values[0]);
  }

  __device__ __forceinline__ void finish(Row& row, const Stat& stat, Index index, bool /*leads*/) const {
    row.finish(stat, inverse_width, call.eps);
    row.y = row_start<T>(call.y, index);
  }

  __device__ __forceinline__ void emit(const Row& row, const Columns& columns, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    Floats<kLanes> y;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      y[lane] = ((values[0][lane] - row.mean) * row.rstd * columns.weights[lane]) + columns.biases[lane];
    }
    store_leader(row.y, slice, y);
  }
};

// The inputs are x and grad_y. The column sums are the weight's gradient and the bias's.
template <class T>
struct Backward : RowOp<T> {
  using RowOp<T>::kLanes;
  static constexpr int kColumnInputs = 1;
  static constexpr int kColumnSums = 2;
  // Two sums for each column leave no registers for its weight, nor for as many columns.
  static constexpr bool kSharedWeights = true;
  static constexpr int kThreadColumns = 32;
  static constexpr int kSparePackets = 8;
  using In = Inputs<kLanes, T, T>;
  struct Stat {
    SumPair moments;
    SumPair upstream;  // Of u = grad_y · weight, and of u · (x - mean).

    template <class Group>
    [[nodiscard]] __device__ __forceinline__ Stat across(const Group& lanes) const {
      const float4 sums = lanes.sums({moments.first, moments.second, upstream.first, upstream.second});
      return {{sums.x, sums.y}, {sums.z, sums.w}};
    }
  };
  using SecondStat = Stat;
  struct Row : Moments<T> {
    float shift;  // grad_x = rstd · u - shift - projection · (x - mean).
    float projection;
    T* grad_x;
  };
  struct Columns {
    Floats<kLanes> weights;
    array<Floats<kLanes>, kColumnSums> sums;
  };

  In inputs;
  LayerNormBackwardCall call;
  float inverse_width;
  float* partial_sums;

  [[nodiscard]] __device__ __forceinline__ Vector column_input(int /*index*/) const { return call.weight; }

  [[nodiscard]] __device__ __forceinline__ Columns begin_columns(const Floats<kLanes>& weights) const {
    return {or_ones(weights, call.weight), {}};
  }

  __device__ __forceinline__ void accumulate(Stat& stat, const Row& row, const Columns& columns, In::Values values,
                                             const Slice<kLanes>& slice) const {
    row.centre(values[0]);
    slice.mask(0.0F, values[0], values[1]);
    row.add(stat.moments, values[0]);
    SumPair packet;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float upstream = values[1][lane] * columns.weights[lane];
      packet = {packet.first + upstream, packet.second + (upstream * values[0][lane])};
    }
    stat.upstream += packet;
  }

  __device__ __forceinline__ void finish(Row& row, const Stat& stat, Index index, bool /*leads*/) const {
    const float step = row.finish(stat.moments, inverse_width, call.eps);
    if (call.x.width == 1) row.rstd = 0.0F;  // The gradient is 0, and 1 / sqrt(eps) would magnify its rounding.
    row.shift = stat.upstream.first * inverse_width;
    row.projection = ((stat.upstream.second * inverse_width) - (step * row.shift)) * row.rstd * row.rstd * row.rstd;
    row.shift *= row.rstd;
    row.grad_x = row_start<T>(call.grad_x, index);
  }

  __device__ __forceinline__ void emit(const Row& row, Columns& columns, const In::Values& values,
                                       const Slice<kLanes>& slice) const {
    Floats<kLanes> gradient;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float centred = values[0][lane] - row.mean;
      const float scaled = values[1][lane] * row.rstd;
      columns.sums[0][lane] += scaled * centred;
      columns.sums[1][lane] += values[1][lane];
      gradient[lane] = (scaled * columns.weights[lane]) - ((centred * row.projection) + row.shift);
    }
    store_leader(row.grad_x, slice, gradient);
  }
};

template <int MaxCluster>
void forward(const LayerNormForwardCall& call, const Target& target) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    const Forward<T> op{.call = call, .inverse_width = inverse_width(call.x)};
    plan_row_launch(target.device, MaxCluster, op, Frame::of(call.y), call.x)(target);
  });
}

// Calls `body` with the RowLaunch of the backward pass.
template <int MaxCluster, class Body>
void plan_backward(const LayerNormBackwardCall& call, const Target& target, const Body& body) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    const Backward<T> op{.call = call,
                         .inverse_width = inverse_width(call.x),
                         .partial_sums = call.sums_columns() ? static_cast<float*>(call.workspace) : nullptr};
    body(plan_row_launch(target.device, MaxCluster, op, Frame::of(call.grad_x), call.x, call.grad_y));
  });
}

template <int MaxCluster>
Index workspace_bytes(const LayerNormBackwardCall& call, const Target& target) {
  Index bytes = 0;
  plan_backward<MaxCluster>(call, target, [&](const auto& rows) { bytes = rows.partial_sum_bytes(); });
  return call.sums_columns() ? bytes : 0;
}

template <int MaxCluster>
void backward(const LayerNormBackwardCall& call, const Target& target) {
  plan_backward<MaxCluster>(call, target, [&](const auto& rows) {
    rows(target);
    if (!call.sums_columns()) return;
    launch_column_sums(target, rows.op.partial_sums, rows.plan.clusters, call.x.width, call.grad_weight,
                       call.grad_bias);
  });
}

}  // namespace

const LayerNormKernels kLayerNormCuda{forward<1>, workspace_bytes<1>, backward<1>};
const LayerNormKernels kLayerNormSm90{forward<kMaxClusterSize>, workspace_bytes<kMaxClusterSize>,
                                      backward<kMaxClusterSize>};

}  // namespace warpsmith
