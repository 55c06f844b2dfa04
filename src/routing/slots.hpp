#pragma once

// The ops that rewrite a token's K slots. Each call does one token at a time, on a thread of either backend.

#include "core/target.hpp"
#include "routing/shard.hpp"

namespace warpsmith {

WS_HOST_DEVICE float weight_sum(const Matrix& weights, Index token) {
  float sum = kWeightSumFloor;
  for (Index k = 0; k < weights.columns; ++k) sum += weights.number(token, k);
  return sum;
}

struct NormalizeCall {
  Matrix in;
  Vector denominator;
  Matrix out;

  WS_HOST_DEVICE void operator()(Index token) const {
    const float sum = weight_sum(in, token);
    denominator.at<float>(token) = sum;
    for (Index k = 0; k < in.columns; ++k) out.set_number(token, k, in.number(token, k) / sum);
  }
};

struct NormalizeGradientCall {
  Matrix in;
  Vector grad_denominator;
  Matrix grad_out;
  Matrix grad_in;

  WS_HOST_DEVICE void operator()(Index token) const {
    const auto upstream = [&](Index k) { return grad_out ? grad_out.number(token, k) : 0.0F; };
    const float sum = weight_sum(in, token);
    const float direct = load_float_or(grad_denominator, token, 0.0F);
    float mean = 0;
    for (Index k = 0; k < in.columns; ++k) mean += upstream(k) * (in.number(token, k) / sum);
    for (Index k = 0; k < in.columns; ++k) grad_in.set_number(token, k, ((upstream(k) - mean) / sum) + direct);
  }
};

struct ShardCall {
  Matrix in;
  Matrix out;
  Shard shard;

  WS_HOST_DEVICE void operator()(Index token) const {
    for (Index k = 0; k < in.columns; ++k) out.set_integer(token, k, shard.renumber(in.integer(token, k)));
  }
};

struct UniqueCall {
  Matrix in;
  Matrix out;

  WS_HOST_DEVICE void operator()(Index token) const {
    for (Index k = 0; k < in.columns; ++k) {
      const Index id = in.integer(token, k);
      Index first = 0;
      while (in.integer(token, first) != id) ++first;
      out.set_integer(token, k, first == k ? id : kNothing);
    }
  }
};

struct SlotKernels {
  void (*normalize)(const NormalizeCall&, const Target&);
  void (*normalize_gradient)(const NormalizeGradientCall&, const Target&);
  void (*shard)(const ShardCall&, const Target&);
  void (*unique)(const UniqueCall&, const Target&);
};

extern const SlotKernels kSlotsCpu;
extern const SlotKernels kSlotsCuda;

}  // namespace warpsmith
