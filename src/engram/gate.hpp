#pragma once

// What the backends of the gate receive, and the arithmetic that they share. Every multiply-add is spelt out, so
// that the kernels for different layouts round alike.

#include "core/target.hpp"
#include "engram/streams.hpp"
#include "formats/fast_math.hpp"
#include "warpsmith/engram.hpp"

namespace warpsmith::engram {

/// Along one row.
struct GateSums {
  float xx = 0;
  float kk = 0;
  float dot = 0;
  float vv = 0;
};

struct GateInputs {
  Extent extent;
  StreamRows x;
  StreamRows k;
  StreamRows v;
  StreamRows weight;  ///< Its streams are on the first axis.
  GateStatistics* statistics = nullptr;
  float* inverse_rms = nullptr;
  EngramGateOptions options;
  float inverse_width = 0;
  float inverse_root_width = 0;

  [[nodiscard]] WS_HOST_DEVICE float scale(const GateStatistics& row) const {
    return row.rx * inverse_root_width * row.rk;
  }
};

struct GateCall : GateInputs {
  StreamRows y;

  [[nodiscard]] WS_HOST_DEVICE GateStatistics finish(const GateSums& sums) const {
    GateStatistics row{sums.dot, 0.5F, reciprocal_sqrt(fmaf(sums.xx, inverse_width, options.eps)),
                       reciprocal_sqrt(fmaf(sums.kk, inverse_width, options.eps))};
    const float z = row.dot * scale(row);
    if (z != 0) row.gate = 1 / (1 + expf(-copysignf(sqrtf(greater(options.clamp, fabsf(z))), z)));
    return row;
  }

  WS_HOST_DEVICE void save(Index index, const GateStatistics& row, const GateSums& sums) const {
    if (statistics != nullptr) statistics[index] = row;
    if (inverse_rms == nullptr) return;
    inverse_rms[index] = reciprocal_sqrt(fmaf(row.gate * row.gate, sums.vv * inverse_width, options.norm_eps));
  }
};

/// Along one row: Σ grad_y · v and Σ grad_normed · v.
struct GateGradientSums {
  float direct = 0;
  float normed = 0;
};

/// One row's gradients, as sums of its inputs.
struct GateFactors {
  float of_dot;
  float x_in_x;
  float k_in_k;
  float gate;
  float normed_in_v;
  float v_in_v;

  [[nodiscard]] WS_HOST_DEVICE float grad_x(float upstream, float x, float k, float weight) const {
    return fmaf(of_dot * weight, k, fmaf(x_in_x, x, upstream));
  }
  [[nodiscard]] WS_HOST_DEVICE float grad_k(float x, float k, float weight) const {
    return fmaf(of_dot * weight, x, k_in_k * k);
  }
  [[nodiscard]] WS_HOST_DEVICE float add_to_grad_weight(float sum, float x, float k) const {
    return fmaf(of_dot * x, k, sum);
  }
  [[nodiscard]] WS_HOST_DEVICE float add_norm_to_grad_v(float sum, float grad_normed, float v) const {
    return fmaf(v_in_v, v, fmaf(normed_in_v, grad_normed, sum));
  }
};

struct GateGradientCall : GateInputs {
  StreamRows grad_y;
  StreamRows grad_normed;
  StreamRows grad_x;
  StreamRows grad_k;
  StreamRows grad_v;
  float* grad_weight = nullptr;
  void* workspace = nullptr;

  /// `r` is the row's inverse_rms, or 0 if there is none.
  [[nodiscard]] WS_HOST_DEVICE GateFactors factors(const GateStatistics& row, float r,
                                                   const GateGradientSums& sums) const {
    // The norm undoes the gate but for its eps: d(gate · r) / d(gate) = eps · r³.
    const float grad_gate = fmaf(sums.normed * r, options.norm_eps * r * r, sums.direct);
    const float size = fabsf(row.dot * scale(row));
    const bool flat = size < options.clamp || size == 0;
    const float q = flat ? 0.0F : grad_gate * row.gate * (1 - row.gate) * 0.5F * scale(row) * reciprocal_sqrt(size);
    const float pull = -q * row.dot * inverse_width;
    const float a = row.gate * r;
    return {
        q, pull * row.rx * row.rx, pull * row.rk * row.rk, row.gate, a, -sums.normed * inverse_width * a * a * a};
  }
};

struct GateKernels {
  void (*forward)(const GateCall&, const Target&);
  Index (*workspace_bytes)(const Extent&, const Target&);
  void (*backward)(const GateGradientCall&, const Target&);
};

extern const GateKernels kGateCpu;
extern const GateKernels kGateCuda;

}  // namespace warpsmith::engram
