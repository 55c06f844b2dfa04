#pragma once

// What the backends of swiglu and geglu receive.

#include "activation/gated_math.hpp"
#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

/// The forward pass has no gradients; the backward pass may lack y.
template <class Options>
struct GatedCall {
  Rows gate;
  Rows up;
  Rows y;
  Rows grad_y;
  Rows grad_gate;
  Rows grad_up;
  Options options;
};

template <class Options>
struct GatedKernels {
  void (*forward)(const GatedCall<Options>&, const Target&);
  void (*backward)(const GatedCall<Options>&, const Target&);
};

using SwigluKernels = GatedKernels<SwigluOptions>;
using GegluKernels = GatedKernels<GegluOptions>;

extern const SwigluKernels kSwigluCpu;
extern const SwigluKernels kSwigluCuda;
extern const GegluKernels kGegluCpu;
extern const GegluKernels kGegluCuda;

}  // namespace warpsmith
