#include <cmath>

#include "norm/column_sum_cpu.hpp"
#include "norm/layer_norm.hpp"

namespace warpsmith {
namespace {

template <class Term>
double mean_of(Index width, const Term& term) {
  double sum = 0;
  for (Index j = 0; j < width; ++j) sum += term(j);
  return sum / static_cast<double>(greater(width, 1));
}

template <class T>
auto row_of(const Rows& rows, Index row) {
  return [values = rows.row(row)](Index j) { return to_float(values.at<T>(j)); };
}

struct Moments {
  double mean;
  double rstd;

  template <class Row>
  static Moments of(const Row& x, Index width, float eps) {
    const double mean = mean_of(width, x);
    const double variance = mean_of(width, [&](Index j) { return (x(j) - mean) * (x(j) - mean); });
    return {mean, 1 / std::sqrt(variance + eps)};
  }

  [[nodiscard]] double normalised(float x) const { return (x - mean) * rstd; }
};

template <class T>
void forward_row(const LayerNormForwardCall& call, Index row) {
  const auto x = row_of<T>(call.x, row);
  const Moments moments = Moments::of(x, call.x.width, call.eps);
  const Vector y = call.y.row(row);
  for (Index j = 0; j < call.x.width; ++j) {
    const double weighed = moments.normalised(x(j)) * load_float_or(call.weight, j, 1);
    y.at<T>(j) = from_float<T>(static_cast<float>(weighed + load_float_or(call.bias, j, 0)));
  }
}

template <class T>
void input_gradient_row(const LayerNormBackwardCall& call, Index row) {
  const auto x = row_of<T>(call.x, row);
  const Moments moments = Moments::of(x, call.x.width, call.eps);
  if (call.grad_weight) static_cast<Moments*>(call.workspace)[row] = moments;
  const auto normalised = [&](Index j) { return moments.normalised(x(j)); };
  const auto upstream = [&, grad_y = row_of<T>(call.grad_y, row)](Index j) -> double {
    return grad_y(j) * load_float_or(call.weight, j, 1);
  };
  const double shift = mean_of(call.x.width, upstream);
  const double projection = mean_of(call.x.width, [&](Index j) { return upstream(j) * normalised(j); });
  const Vector grad_x = call.grad_x.row(row);
  for (Index j = 0; j < call.x.width; ++j) {
    grad_x.at<T>(j) =
        from_float<T>(static_cast<float>(moments.rstd * (upstream(j) - shift - (normalised(j) * projection))));
  }
}

void forward(const LayerNormForwardCall& call, const Target& /*target*/) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    parallel_for(call.x.count, call.x.width, [&](Index row) { forward_row<T>(call, row); });
  });
}

// The workspace carries each row's moments from the input's gradient to the weight's.
Index workspace_bytes(const LayerNormBackwardCall& call, const Target& /*target*/) {
  return call.grad_weight ? call.x.count * Index{sizeof(Moments)} : 0;
}

void backward(const LayerNormBackwardCall& call, const Target& /*target*/) {
  with_float_type(call.x.dtype, [&]<class T>(T) {
    const auto grad_y_of = [&](Index row) { return row_of<T>(call.grad_y, row); };
    parallel_for(call.x.count, call.x.width, [&](Index row) { input_gradient_row<T>(call, row); });
    if (call.grad_bias) sum_columns(call.x, call.grad_bias, grad_y_of);
    if (!call.grad_weight) return;
    sum_columns(call.x, call.grad_weight, [&](Index row) {
      const Moments moments = static_cast<const Moments*>(call.workspace)[row];
      return [moments, grad_y = grad_y_of(row), x = row_of<T>(call.x, row)](Index j) {
        return grad_y(j) * moments.normalised(x(j));
      };
    });
  });
}

}  // namespace

const LayerNormKernels kLayerNormCpu{forward, workspace_bytes, backward};

}  // namespace warpsmith
