#include <algorithm>

#include "core/parallel.hpp"
#include "formats/elements.hpp"
#include "norm/column_sum_cpu.hpp"
#include "norm/rms_norm.hpp"

namespace warpsmith {
namespace {

template <class S>
float gain_at(const RmsNormRounding<S>& rounding, const Vector& weight, Index column) {
  return weight ? rounding.gain(load_float(weight, column)) : 1.0F;
}

float mean(double sum, Index count) {
  return static_cast<float>(sum / static_cast<double>(std::max<Index>(count, 1)));
}

template <class S>
float rstd_of(const RmsNormRounding<S>& rounding, const Vector& row, Index width) {
  double squares = 0;
  for (Index j = 0; j < width; ++j) {
    const double value = to_float(row.at<S>(j));
    squares += value * value;
  }
  return rounding.rstd(mean(squares, width));
}

template <class T, class S>
void forward_row(const RmsNormForwardCall& call, Index row) {
  const RmsNormRounding<S> rounding{call.options};
  const Index width = call.x.width;
  const Vector x = call.x.row(row);
  const Vector y = call.y.row(row);
  const Vector input = call.adds ? call.sum.row(row) : x;
  if (call.adds) {
    const Vector residual = call.residual.row(row);
    for (Index j = 0; j < width; ++j) {
      input.at<S>(j) = from_float<S>(to_float(x.at<T>(j)) + to_float(residual.at<S>(j)));
    }
  }
  const float rstd = rstd_of(rounding, input, width);
  for (Index j = 0; j < width; ++j) {
    const float normalised = rounding.weighed(to_float(input.at<S>(j)) * rstd);
    y.at<T>(j) = from_float<T>(normalised * gain_at(rounding, call.weight, j));
  }
}

template <class T, class S>
void input_gradient_row(const RmsNormBackwardCall& call, Index row) {
  const RmsNormRounding<S> rounding{call.options};
  const Index width = call.input.width;
  const Vector input = call.input.row(row);
  const Vector grad_y = call.grad_y.row(row);
  const float rstd = rstd_of(rounding, input, width);
  if (call.grad_weight) static_cast<float*>(call.workspace)[row] = rstd;
  const auto normalised = [&](Index j) { return to_float(input.at<S>(j)) * rstd; };
  const auto upstream = [&](Index j) { return to_float(grad_y.at<T>(j)) * gain_at(rounding, call.weight, j); };

  double dot = 0;
  for (Index j = 0; j < width; ++j) dot += static_cast<double>(upstream(j)) * normalised(j);
  const float projection = mean(dot, width);

  const Vector grad_sum = call.grad_sum.row(row);
  const Vector grad_x = call.grad_x.row(row);
  const Vector grad_residual = call.grad_residual.row(row);
  for (Index j = 0; j < width; ++j) {
    float gradient = rstd * (upstream(j) - (normalised(j) * projection));
    if (grad_sum) gradient += to_float(grad_sum.at<S>(j));
    grad_x.at<T>(j) = from_float<T>(gradient);
    if (grad_residual) grad_residual.at<S>(j) = from_float<S>(gradient);
  }
}

template <class T, class S>
void weight_gradient(const RmsNormBackwardCall& call) {
  const RmsNormRounding<S> rounding{call.options};
  sum_columns(call.input, call.grad_weight, [&](Index row) {
    const float rstd = static_cast<const float*>(call.workspace)[row];
    return [&rounding, rstd, input = call.input.row(row), grad_y = call.grad_y.row(row)](Index j) {
      const double normalised = rounding.weighed(to_float(input.at<S>(j)) * rstd);
      return normalised * to_float(grad_y.at<T>(j));
    };
  });
}

void forward(const RmsNormForwardCall& call, const Target& /*target*/) {
  with_float_types(call.x.dtype, call.adds ? call.sum.dtype : call.x.dtype, [&]<class T, class S>(T, S) {
    parallel_for(call.x.count, call.x.width, [&](Index row) { forward_row<T, S>(call, row); });
  });
}

// The workspace carries each row's reciprocal RMS from the input's gradient to the weight's.
Index workspace_bytes(const RmsNormBackwardCall& call, const Target& /*target*/) {
  return call.grad_weight ? call.input.count * Index{sizeof(float)} : 0;
}

void backward(const RmsNormBackwardCall& call, const Target& /*target*/) {
  with_float_types(call.grad_y.dtype, call.input.dtype, [&]<class T, class S>(T, S) {
    parallel_for(call.input.count, call.input.width, [&](Index row) { input_gradient_row<T, S>(call, row); });
    if (call.grad_weight) weight_gradient<T, S>(call);
  });
}

}  // namespace

const RmsNormKernels kRmsNormCpu{forward, workspace_bytes, backward};

}  // namespace warpsmith
