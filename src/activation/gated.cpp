#include "activation/gated.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

const Op<SwigluKernels> kSwiglu("swiglu", {{&kCpuBackend, &kSwigluCpu}, WS_IF_CUDA({&kCudaBackend, &kSwigluCuda})});
const Op<GegluKernels> kGeglu("geglu", {{&kCpuBackend, &kGegluCpu}, WS_IF_CUDA({&kCudaBackend, &kGegluCuda})});

template <class Tensors, class Options>
void run(const Op<GatedKernels<Options>>& op, const Tensors& tensors, const Options& options,
         const Execution& execution) {
  const TensorView& gate = tensors.gate;
  const Arguments check(op.name(), gate.device());
  if constexpr (std::is_same_v<Options, SwigluOptions>) {
    check.require_finite("gate_multiplier", options.gate_multiplier);
    check.require_finite("down_multiplier", options.down_multiplier);
  }
  GatedCall<Options> call{.gate = check("gate", gate).floating().rows(),
                          .up = check("up", tensors.up).like(gate).rows(),
                          .y = check("y", tensors.y).like(gate).output().rows(),
                          .options = options};
  if constexpr (std::is_same_v<Tensors, SwigluBackward>) {
    call.grad_y = check("grad_y", tensors.grad_y).like(gate).rows();
    call.grad_gate = check("grad_gate", tensors.grad_gate).like(gate).output().rows();
    call.grad_up = check("grad_up", tensors.grad_up).like(gate).output().rows();
    op.run(&GatedKernels<Options>::backward, call, gate.device(), execution);
  } else {
    op.run(&GatedKernels<Options>::forward, call, gate.device(), execution);
  }
}

}  // namespace

void swiglu_forward(const SwigluForward& tensors, const SwigluOptions& options, const Execution& execution) {
  run(kSwiglu, tensors, options, execution);
}

void swiglu_backward(const SwigluBackward& tensors, const SwigluOptions& options, const Execution& execution) {
  run(kSwiglu, tensors, options, execution);
}

void geglu_forward(const GegluForward& tensors, const GegluOptions& options, const Execution& execution) {
  run(kGeglu, tensors, options, execution);
}

void geglu_backward(const GegluBackward& tensors, const GegluOptions& options, const Execution& execution) {
  run(kGeglu, tensors, options, execution);
}

}  // namespace warpsmith
