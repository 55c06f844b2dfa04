#include <algorithm>
#include <array>

#include "core/parallel.hpp"
#include "routing/reduce.hpp"

namespace warpsmith {
namespace {

constexpr Index kSpanColumns = 256;

template <class T>
void sum_span(const SlotSumCall& call, Index token, Index first) {
  const Index width = std::min(kSpanColumns, call.x.columns - first);
  std::array<float, kSpanColumns> sums{};
  for (Index k = 0; k < call.positions.columns; ++k) {
    const int row = call.positions.at<int>(token, k);
    if (row < 0) continue;
    const float factor = call.factor(token, k, row);
    for (Index j = 0; j < width; ++j) sums[j] = std::fma(to_float(call.x.at<T>(row, first + j)), factor, sums[j]);
  }
  for (Index j = 0; j < width; ++j) {
    const float value = sums[j] * call.final_scale();
    if (call.y.dtype == DType::kFloat8E4M3) {
      call.y.at<Float8E4M3>(token, first + j) = from_float<Float8E4M3>(value);
    } else {
      call.y.at<T>(token, first + j) = from_float<T>(value);
    }
  }
}

void forward(const SlotSumCall& call, const Target& /*target*/) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    parallel_for(call.y.rows, call.positions.columns * call.x.columns, [&](Index token) {
      for (Index first = 0; first < call.x.columns; first += kSpanColumns) sum_span<T>(call, token, first);
    });
  });
}

// Writes the row's gradient, and returns the weight's.
template <class T>
float slot_gradients(const SlotSumCall& call, Index token, Index k, int row) {
  call.uses[row] = 1;
  const float factor = call.factor(token, k, row) * call.final_scale();
  double dot = 0;
  for (Index j = 0; j < call.x.columns; ++j) {
    const float upstream = to_float(call.grad_y.at<T>(token, j));
    if (call.grad_x) call.grad_x.at<T>(row, j) = from_float<T>(upstream * factor);
    if (call.grad_weights) dot += static_cast<double>(upstream) * to_float(call.x.at<T>(row, j));
  }
  return static_cast<float>(dot) * call.row_scale(row) * call.final_scale();
}

template <class T>
void backward_as(const SlotSumCall& call) {
  std::fill_n(call.uses, call.x.rows, 0);
  parallel_for(call.positions.rows, call.positions.columns * call.x.columns, [&](Index token) {
    for (Index k = 0; k < call.positions.columns; ++k) {
      const int row = call.positions.at<int>(token, k);
      const float grad_weight = row < 0 ? 0.0F : slot_gradients<T>(call, token, k, row);
      if (call.grad_weights) call.grad_weights.set_number(token, k, grad_weight);
    }
  });
  parallel_for(call.grad_x.rows, call.x.columns, [&](Index row) {
    if (call.uses[row] == 0) std::fill_n(&call.grad_x.at<T>(row, 0), call.x.columns, T{});
  });
}

void backward(const SlotSumCall& call, const Target& /*target*/) {
  with_float_type(call.x.dtype, [&]<class T>(T) { backward_as<T>(call); });
}

}  // namespace

const ReduceKernels kReduceCpu{forward, backward};

}  // namespace warpsmith
