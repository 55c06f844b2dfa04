#pragma once

// The stages of Coefficients and CoefficientsBackward, for both backends. `stage(items, body)` is the backend's: it
// calls `body(token, item)` for each item of each of its tokens, and makes the results visible to the next stage.

#include "mhc/sinkhorn.hpp"

namespace warpsmith::mhc {

WS_HOST_DEVICE float sigmoid(float z) { return 1.0F / (1.0F + expf(-z)); }

WS_HOST_DEVICE void finish_projection(const Coefficients& step, Index token, int mix) {
  const Shape& shape = step.shape;
  float sum = 0;
  float squares = 0;
#pragma unroll 8
  for (Index slab = 0; slab < step.slabs; ++slab) {
    const float* row = step.sums + (((slab * shape.tokens) + token) * shape.pitch());
    sum += row[mix];
    squares += row[shape.padded_mixes()];
  }
  const float rstd =
      1.0F / sqrtf((squares / static_cast<float>(shape.streams * shape.width)) + step.options.rms_eps);
  step.mixes.set(token, 0, mix, sum * rstd);
  if (mix == 0) step.rstd.set(0, 0, token, rstd);
}

/// One of a token's mixes, and where it goes.
struct Mix {
  int part;  ///< 0 for pre, 1 for post and 2 for comb.
  int row;   ///< In comb.
  int column;
  float scale;
  float z;

  static WS_HOST_DEVICE Mix of(const Coefficients& step, Index token, int mix) {
    const int line = mix / step.shape.streams;
    const int part = lesser(line, 2);
    const float scale = step.scale.get(0, 0, part);
    return {part, line - 2, mix % step.shape.streams, scale,
            fmaf(step.mixes.get(token, 0, mix), scale, step.base.get(0, 0, mix))};
  }
};

WS_HOST_DEVICE void split(const Coefficients& step, Index token, int index) {
  const Mix mix = Mix::of(step, token, index);
  if (mix.part == 2) {
    step.logits.set(token, mix.row, mix.column, mix.z);
  } else if (mix.part == 1) {
    step.post.set(token, 0, mix.column, sigmoid(mix.z) * step.options.post_mult);
  } else {
    step.pre.set(token, 0, mix.column, sigmoid(mix.z) + step.options.pre_eps);
  }
}

WS_HOST_DEVICE void split_backward(const CoefficientsBackward& step, Index token, int index) {
  const Mix mix = Mix::of(step.forward, token, index);
  const float slope = sigmoid(mix.z) * sigmoid(-mix.z);
  float grad = 0;
  if (mix.part == 2) {
    grad = step.grad_logits.get_or(token, mix.row, mix.column, 0);
  } else if (mix.part == 1) {
    grad = step.grad_post.get_or(token, 0, mix.column, 0) * step.forward.options.post_mult * slope;
  } else {
    grad = step.grad_pre.get_or(token, 0, mix.column, 0) + step.grad_pre_from_apply.get_or(token, 0, mix.column, 0);
    grad *= slope;
  }
  step.terms[(index * step.forward.shape.tokens) + token] = grad;
  step.grad_mixes.set(token, 0, index, grad * mix.scale);
}

WS_HOST_DEVICE void scale_term(const CoefficientsBackward& step, Index token, int part) {
  const Shape& shape = step.forward.shape;
  const int end = part == 2 ? shape.mixes : (part + 1) * shape.streams;
  float sum = 0;
#pragma unroll 4
  for (int mix = part * shape.streams; mix < end; ++mix) {
    sum += step.terms[(mix * shape.tokens) + token] * step.forward.mixes.get(token, 0, mix);
  }
  step.terms[((shape.mixes + part) * shape.tokens) + token] = sum;
}

WS_HOST_DEVICE void write_factor(const CoefficientsBackward& step, Index token, int item) {
  const Shape& shape = step.forward.shape;
  const float rstd = step.forward.rstd.get(0, 0, token);
  float factor = item < shape.mixes ? rstd * step.grad_mixes.get(token, 0, item) : 0.0F;
  if (item == shape.padded_mixes()) {
    const auto* mixes = static_cast<const float*>(step.forward.mixes.data);
#pragma unroll 8
    for (int mix = 0; mix < shape.mixes; ++mix) {
      factor -= step.grad_mixes.get(token, 0, mix) * mixes[step.forward.mixes.offset(token, 0, mix)];
    }
    factor = factor * rstd / static_cast<float>(shape.streams * shape.width) * rstd;
  }
  step.factors[(token * shape.pitch()) + item] = factor;
}

template <int Size, class Stage>
WS_HOST_DEVICE void run_stages(const Coefficients& step, const Stage& stage) {
  if (step.sums != nullptr)
    stage(step.shape.mixes, [&](Index token, int mix) { finish_projection(step, token, mix); });
  if (step.scale) stage(step.shape.mixes, [&](Index token, int mix) { split(step, token, mix); });
  if (step.comb) stage(1, [&](Index token, int) { sinkhorn<Size>(step, token); });
}

template <int Size, class Stage>
WS_HOST_DEVICE void run_stages(const CoefficientsBackward& step, const Stage& stage) {
  const Coefficients& forward = step.forward;
  const int streams = forward.shape.streams;
  if (forward.logits && forward.scale) {
    stage(streams * streams, [&](Index token, int item) { split(forward, token, (2 * streams) + item); });
  }
  if (step.divisors != nullptr) stage(1, [&](Index token, int) { sinkhorn_backward<Size>(step, token); });
  if (step.terms != nullptr) {
    stage(forward.shape.mixes, [&](Index token, int mix) { split_backward(step, token, mix); });
    stage(forward.shape.scales(), [&](Index token, int part) { scale_term(step, token, part); });
  }
  if (step.factors != nullptr) {
    stage(forward.shape.padded_mixes() + 1, [&](Index token, int item) { write_factor(step, token, item); });
  }
}

}  // namespace warpsmith::mhc
