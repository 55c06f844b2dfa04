#pragma once

// What the backends of rms_norm and add_rms_norm receive, and the arithmetic that they share.

#include "core/operands.hpp"
#include "core/target.hpp"
#include "formats/fast_math.hpp"
#include "formats/floats.hpp"
#include "warpsmith/norm.hpp"

namespace warpsmith {

struct RmsNormForwardCall {
  Rows x;
  Rows residual;
  Vector weight;
  Rows y;
  Rows sum;
  RmsNormOptions options;
  bool adds = false;
};

struct RmsNormBackwardCall {
  Rows grad_y;
  Rows grad_sum;
  Rows input;
  Vector weight;
  Rows grad_x;
  Rows grad_residual;
  Vector grad_weight;
  RmsNormOptions options;
  void* workspace = nullptr;
};

struct RmsNormKernels {
  void (*forward)(const RmsNormForwardCall&, const Target&);
  Index (*workspace_bytes)(const RmsNormBackwardCall&, const Target&);
  void (*backward)(const RmsNormBackwardCall&, const Target&);
};

extern const RmsNormKernels kRmsNormCpu;
extern const RmsNormKernels kRmsNormCuda;
extern const RmsNormKernels kRmsNormSm90;

/// The rounding points of a casting mode. S is the type of the row that is normalised.
template <class S>
struct RmsNormRounding {
  RmsNormOptions options;

  [[nodiscard]] WS_HOST_DEVICE float rstd(float mean_square) const {
    return narrow_if(options.casting == Casting::kNone, reciprocal_sqrt(mean_square + options.eps));
  }
  [[nodiscard]] WS_HOST_DEVICE float gain(float weight) const {
    return narrow_if(options.casting == Casting::kNone, weight + options.offset);
  }
  /// The normalised value as the weight sees it.
  [[nodiscard]] WS_HOST_DEVICE float weighed(float normalised) const {
    return narrow_if(options.casting != Casting::kGemma, normalised);
  }

 private:
  static WS_HOST_DEVICE float narrow_if(bool narrows, float value) { return narrows ? round_to<S>(value) : value; }
};

}  // namespace warpsmith
