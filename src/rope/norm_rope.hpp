#pragma once

// What the backends of rms_norm_rope receive.

#include "norm/rms_norm.hpp"
#include "rope/rope.hpp"

namespace warpsmith {

inline constexpr int kNarrowestNormedHead = 16;
inline constexpr int kWidestNormedHead = 256;

/// The workspace has room for this many partial sums of the weight's gradient.
inline constexpr Index kMostNormRopeParts = kRmsNormRopeWorkspaceBytes / (kWidestNormedHead * Index{sizeof(float)});

struct NormRopeCall {
  RopeCall rope;  ///< Its q goes from x to y, or to grad_x. It has no k.
  Vector weight;
  RmsNormOptions options;
  HeadTensor grad_y;
  Vector grad_weight;
  float* partial_sums = nullptr;
};

struct NormRopeKernels {
  void (*forward)(const NormRopeCall&, const Target&);
  void (*backward)(const NormRopeCall&, const Target&);
};

extern const NormRopeKernels kNormRopeCpu;
extern const NormRopeKernels kNormRopeCuda;

}  // namespace warpsmith
