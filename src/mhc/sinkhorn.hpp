#pragma once

// Sinkhorn's iteration on one token's matrix and its derivative, for both backends.

#include "formats/array.hpp"
#include "formats/fast_math.hpp"
#include "mhc/steps.hpp"

namespace warpsmith::mhc {

/// As exact as a division for a normal `x`, without the branch that would keep a matrix's lines from overlapping.
WS_HOST_DEVICE float reciprocal(float x) {
  const float guess = fast_reciprocal(x);
#ifdef __CUDA_ARCH__
  return fmaf(guess, fmaf(-x, guess, 1.0F), guess);
#else
  return guess;
#endif
}

/// A matrix of up to Size streams. Its padding is 0 and stays so.
template <int Size>
struct Square {
  array<Floats<Size>, Size> values;

  /// Element k of a column, or of a row.
  template <bool Columns>
  WS_HOST_DEVICE float& at(int line, int k) {
    return Columns ? values[k][line] : values[line][k];
  }

  static WS_HOST_DEVICE Square load(const StreamRows& operand, Index token, int streams) {
    Square square{};
    with_float_type(operand.dtype, [&](auto type) {
      const auto* data = static_cast<const decltype(type)*>(operand.data);
      square.each(streams,
                  [&](float& value, int i, int j) { value = to_float(data[operand.offset(token, i, j)]); });
    });
    return square;
  }

  /// To FP32.
  WS_HOST_DEVICE void store(const StreamRows& operand, Index token, int streams) {
    auto* data = static_cast<float*>(operand.data);
    each(streams, [&](float value, int i, int j) { data[operand.offset(token, i, j)] = value; });
  }

  template <class Body>
  WS_HOST_DEVICE void each(int streams, const Body& body) {
#pragma unroll
    for (int i = 0; i < Size; ++i) {
#pragma unroll
      for (int j = 0; j < Size; ++j) {
        if (i < streams && j < streams) body(values[i][j], i, j);
      }
    }
  }

  WS_HOST_DEVICE void softmax(int streams) {
    Floats<Size> highest{};
    each(streams, [&](float value, int i, int j) { highest[i] = j == 0 ? value : fmaxf(highest[i], value); });
    each(streams, [&](float& value, int i, int) { value = expf(value - highest[i]); });
    divide<false>(streams, 0.0F, nullptr, 0);
  }

  /// Divides each line by its sum plus eps, which it keeps at `divisors` unless that is null.
  template <bool Columns>
  WS_HOST_DEVICE void divide(int streams, float eps, float* divisors, Index stride) {
#pragma unroll
    for (int line = 0; line < Size; ++line) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k < Size; ++k) sum += at<Columns>(line, k);
      const float divisor = line < streams ? sum + eps : 1.0F;
      if (divisors != nullptr && line < streams) divisors[line * stride] = divisor;
      const float factor = reciprocal(divisor);
#pragma unroll
      for (int k = 0; k < Size; ++k) at<Columns>(line, k) *= factor;
    }
  }

  /// Takes a division back, and `grad` with it.
  template <bool Columns>
  WS_HOST_DEVICE void undo(const Floats<Size>& divisors, Square& grad) {
#pragma unroll
    for (int line = 0; line < Size; ++line) {
      float dot = 0;
#pragma unroll
      for (int k = 0; k < Size; ++k) dot += grad.template at<Columns>(line, k) * at<Columns>(line, k);
      const float factor = reciprocal(divisors[line]);
#pragma unroll
      for (int k = 0; k < Size; ++k) {
        float& slope = grad.template at<Columns>(line, k);
        slope = (slope - dot) * factor;
        at<Columns>(line, k) *= divisors[line];
      }
    }
  }

  /// From the softmax on. `divisors` is null, or this token's part of CoefficientsBackward's.
  WS_HOST_DEVICE void iterate(const Coefficients& step, float* divisors) {
    const int streams = step.shape.streams;
    const Index stride = step.shape.tokens;
    const float eps = step.options.sinkhorn_eps;
    const auto place = [&](Index division) {
      return divisors == nullptr ? nullptr : divisors + (division * streams * stride);
    };
    each(streams, [&](float& value, int, int) { value += eps; });
#pragma unroll 1
    for (Index round = 0; round < step.options.repeat; ++round) {
      if (round > 0) divide<false>(streams, eps, place((2 * round) - 1), stride);
      divide<true>(streams, eps, place(2 * round), stride);
    }
  }
};

template <int Size>
WS_HOST_DEVICE void sinkhorn(const Coefficients& step, Index token) {
  auto square = Square<Size>::load(step.logits, token, step.shape.streams);
  square.softmax(step.shape.streams);
  square.iterate(step, nullptr);
  square.store(step.comb, token, step.shape.streams);
}

/// Only the divisors are kept on the way forward: multiplying by them gives each earlier matrix again.
template <int Size>
WS_HOST_DEVICE void sinkhorn_backward(const CoefficientsBackward& step, Index token) {
  const Shape& shape = step.forward.shape;
  auto softmax = Square<Size>::load(step.forward.logits, token, shape.streams);
  auto grad = Square<Size>::load(step.grad_comb, token, shape.streams);
  softmax.softmax(shape.streams);
  Square<Size> square = softmax;
  square.iterate(step.forward, step.divisors + token);

  const auto divisors_of = [&](Index division) {
    Floats<Size> divisors;
#pragma unroll
    for (int line = 0; line < Size; ++line) {
      const bool real = division >= 0 && line < shape.streams;
      divisors[line] = real ? step.divisors[(((division * shape.streams) + line) * shape.tokens) + token] : 1.0F;
    }
    return divisors;
  };
#pragma unroll 1
  for (Index round = step.forward.options.repeat - 1; round >= 0; --round) {
    const Floats<Size> of_rows = divisors_of((2 * round) - 1);
    square.template undo<true>(divisors_of(2 * round), grad);
    // The softmax's rule is that of a division by 1, times the softmax.
    if (round == 0) square = softmax;
    square.template undo<false>(of_rows, grad);
  }
  grad.each(shape.streams, [&](float& value, int i, int j) { value *= softmax.values[i][j]; });
  grad.store(step.grad_logits, token, shape.streams);
}

}  // namespace warpsmith::mhc
