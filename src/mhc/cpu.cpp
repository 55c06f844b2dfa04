#include <algorithm>
#include <array>
#include <numeric>

#include "core/parallel.hpp"
#include "mhc/coefficients.hpp"
#include "mhc/weights.hpp"

namespace warpsmith::mhc {
namespace {

constexpr Index kSpanColumns = 64;
static_assert(kWidthStep % kSpanColumns == 0);
using Values = std::array<float, kSpanColumns>;
using Streams = std::array<Values, kMhcMaxStreams>;

/// Some columns of a token. Those past the width, and those of an absent operand, read as 0.
struct Span {
  Index token;
  Index first;
  Index width;

  [[nodiscard]] Values read(const StreamRows& operand, int stream = 0) const {
    Values values{};
    if (!operand) return values;
    with_float_type(operand.dtype, [&]<class T>(T) {
      const T* data = static_cast<const T*>(operand.data) + operand.offset(token, stream, first);
      for (Index k = 0; k < count(); ++k) values[k] = to_float(data[k * operand.column_stride]);
    });
    return values;
  }

  [[nodiscard]] Streams read_all(const StreamRows& operand, int streams) const {
    Streams values;
    for (int i = 0; i < streams; ++i) values[i] = read(operand, i);
    return values;
  }

  void write(const StreamRows& operand, int stream, const Values& values) const {
    with_float_type(operand.dtype, [&]<class T>(T) {
      T* data = static_cast<T*>(operand.data) + operand.offset(token, stream, first);
      for (Index k = 0; k < count(); ++k) data[k] = from_float<T>(values[k]);
    });
  }

  [[nodiscard]] Index count() const { return std::min(kSpanColumns, width - first); }
};

Values scaled(float factor, Values values) {
  for (float& value : values) value *= factor;
  return values;
}

void add(Values& sums, float factor, const float* values) {
  for (Index k = 0; k < kSpanColumns; ++k) sums[k] += factor * values[k];
}

double dot(const Values& left, const float* right) {
  std::array<double, 8> sums{};
  for (Index first = 0; first < kSpanColumns; first += 8) {
    for (Index k = 0; k < 8; ++k) sums[k] += static_cast<double>(left[first + k]) * right[first + k];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class Body>
void for_each_token(const Shape& shape, const Body& body) {
  parallel_for(shape.tokens, shape.streams * (shape.width + 64), body);
}

template <class Body>
void for_each_span(const Shape& shape, Index token, const Body& body) {
  for (Index first = 0; first < shape.width; first += kSpanColumns) body(Span{token, first, shape.width});
}

void carry(const Layer& layer, const Span& span, int streams, Streams& residual) {
  if (layer.layer_input) {
    Values sums = scaled(layer.pre.get_or(span.token, 0, 0, 1), residual[0]);
    for (int i = 1; i < streams; ++i) add(sums, layer.pre.get_or(span.token, 0, i, 1), residual[i].data());
    span.write(layer.layer_input, 0, sums);
  }
  if (!layer.residual) return;
  const Values x = span.read(layer.layer_output);
  for (int j = 0; j < streams; ++j) {
    Values sums = scaled(layer.post.get_or(span.token, 0, j, 1), x);
    for (int i = 0; layer.comb && i < streams; ++i) add(sums, layer.comb.get(span.token, i, j), residual[i].data());
    span.write(layer.residual, j, sums);
  }
}

void run(const Chain& step) {
  for_each_token(step.shape, [&](Index token) {
    for_each_span(step.shape, token, [&](const Span& span) {
      for (int layer = 0; layer < step.count; ++layer) {
        const StreamRows& source = layer == 0 ? step.residual : step.layers[layer - 1].residual;
        Streams residual = span.read_all(source, step.shape.streams);
        carry(step.layers[layer], span, step.shape.streams, residual);
      }
    });
  });
}

/// Takes the layer's output as source `streams`, whose row of comb is post.
void post_backward_from(const PostBackward& step, Index token, int source) {
  const int streams = step.shape.streams;
  const bool is_layer = source == streams;
  const int stream = is_layer ? 0 : source;
  const StreamRows& factors = is_layer ? step.post : step.comb;
  std::array<double, kMhcMaxStreams> dots{};
  for_each_span(step.shape, token, [&](const Span& span) {
    const Values values = span.read(is_layer ? step.layer_output : step.residual, stream);
    Values sums{};
    for (int j = 0; j < streams; ++j) {
      const Values upstream = span.read(step.grad_out, j);
      dots[j] += dot(values, upstream.data());
      if (factors) add(sums, factors.get(token, stream, j), upstream.data());
    }
    if (factors) span.write(is_layer ? step.grad_layer_output : step.grad_residual, stream, sums);
  });
  const StreamRows& gradient = is_layer ? step.grad_post : step.grad_comb;
  for (int j = 0; j < streams; ++j) gradient.set(token, stream, j, static_cast<float>(dots[j]));
}

void run(const PostBackward& step) {
  const int streams = step.shape.streams;
  for_each_token(step.shape, [&](Index token) {
    for (int source = step.residual ? 0 : streams; source <= streams; ++source)
      post_backward_from(step, token, source);
  });
}

Index weight_offset(const Shape& shape, int mix, int stream, Index column) {
  return (mix * shape.padded_columns()) + (stream * shape.padded_width()) + column;
}

constexpr int kMaxMixes = kMhcMaxStreams * (kMhcMaxStreams + 2);

void run(const Project& step) {
  const Shape& shape = step.shape;
  for_each_token(shape, [&](Index token) {
    std::array<double, kMaxMixes> sums{};
    double squares = 0;
    for_each_span(shape, token, [&](const Span& span) {
      for (int i = 0; i < shape.streams; ++i) {
        const Values x = span.read(step.residual, i);
        squares += dot(x, x.data());
        for (int mix = 0; mix < shape.mixes; ++mix) {
          sums[mix] += dot(x, step.weights + weight_offset(shape, mix, i, span.first));
        }
      }
    });
    float* row = step.sums + (token * shape.pitch());
    std::copy_n(sums.begin(), shape.mixes, row);
    row[shape.padded_mixes()] = static_cast<float>(squares);
  });
}

void weight_gradient(const ProjectBackward& step, int stream, Index first) {
  const Shape& shape = step.shape;
  std::array<std::array<double, kSpanColumns>, kMaxMixes> sums{};
  for (Index token = 0; token < shape.tokens; ++token) {
    const Values x = Span{token, first, shape.width}.read(step.residual, stream);
    for (int mix = 0; mix < shape.mixes; ++mix) {
      const double factor = step.factors[(token * shape.pitch()) + mix];
      for (Index k = 0; k < kSpanColumns; ++k) sums[mix][k] += factor * x[k];
    }
  }
  for (int mix = 0; mix < shape.mixes; ++mix) {
    std::ranges::copy(sums[mix], step.grad_weights + weight_offset(shape, mix, stream, first));
  }
}

void run(const ProjectBackward& step) {
  const Shape& shape = step.shape;
  for_each_token(shape, [&](Index token) {
    const float* factors = step.factors + (token * shape.pitch());
    for_each_span(shape, token, [&](const Span& span) {
      const Values grad_x = span.read(step.grad_layer_input);
      for (int i = 0; i < shape.streams; ++i) {
        Values sums = scaled(factors[shape.padded_mixes()], span.read(step.residual, i));
        for (int mix = 0; mix < shape.mixes; ++mix) {
          add(sums, factors[mix], step.weights + weight_offset(shape, mix, i, span.first));
        }
        add(sums, step.pre.get_or(token, 0, i, 0), grad_x.data());
        add(sums, 1, span.read(step.upstream, i).data());
        span.write(step.grad_residual, i, sums);
      }
    });
  });
  if (step.grad_weights == nullptr) return;
  const Index spans = ceil_div(shape.width, kSpanColumns);
  parallel_for(shape.streams * spans, shape.tokens * kSpanColumns, [&](Index index) {
    weight_gradient(step, static_cast<int>(index / spans), index % spans * kSpanColumns);
  });
}

template <class Stages>
void run_by_token(const Stages& step, const Shape& shape) {
  for_each_token(shape, [&](Index token) {
    const auto stage = [&](int items, const auto& body) {
      for (int item = 0; item < items; ++item) body(token, item);
    };
    if (shape.streams <= 4) {
      run_stages<4>(step, stage);
    } else {
      run_stages<kMhcMaxStreams>(step, stage);
    }
  });
}

void run(const Coefficients& step) { run_by_token(step, step.shape); }
void run(const CoefficientsBackward& step) { run_by_token(step, step.forward.shape); }
void run(const Weigh& step) { run_pass(WeighPass{step}); }
void run(const WeighBackward& step) { run_pass(WeighBackwardPass{step}); }

void run(const AffineBackward& step) {
  const Index tokens = step.shape.tokens;
  for (Index line = 0; line < step.shape.mixes + step.shape.scales(); ++line) {
    const float* terms = step.terms + (line * tokens);
    step.set(line, static_cast<float>(std::accumulate(terms, terms + tokens, 0.0)));
  }
}

void run_steps(const Steps& steps, const Target& /*target*/) {
  for (const Step& step : steps) std::visit([](const auto& which) { run(which); }, step);
}

}  // namespace

const Kernels kCpu{run_steps};

}  // namespace warpsmith::mhc
