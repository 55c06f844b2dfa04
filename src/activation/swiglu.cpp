#include "activation/swiglu.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

const Op<SwigluKernels> kSwiglu("swiglu", {{&kCpuBackend, &kSwigluCpu}, WS_IF_CUDA({&kCudaBackend, &kSwigluCuda})});

template <class Tensors>
SwigluCall checked(const Tensors& tensors, const SwigluOptions& options, const Arguments& check) {
  check.require_finite("gate_multiplier", options.gate_multiplier);
  check.require_finite("down_multiplier", options.down_multiplier);
  return {.gate = check("gate", tensors.gate).floating().rows(),
          .up = check("up", tensors.up).like(tensors.gate).rows(),
          .y = check("y", tensors.y).like(tensors.gate).output().rows(),
          .options = options};
}

}  // namespace

void swiglu_forward(const SwigluForward& tensors, const SwigluOptions& options, const Execution& execution) {
  const Device device = tensors.gate.device();
  kSwiglu.run(&SwigluKernels::forward, checked(tensors, options, {kSwiglu.name(), device}), device, execution);
}

void swiglu_backward(const SwigluBackward& tensors, const SwigluOptions& options, const Execution& execution) {
  const TensorView& gate = tensors.gate;
  const Arguments check(kSwiglu.name(), gate.device());
  SwigluCall call = checked(tensors, options, check);
  call.grad_y = check("grad_y", tensors.grad_y).like(gate).rows();
  call.grad_gate = check("grad_gate", tensors.grad_gate).like(gate).output().rows();
  call.grad_up = check("grad_up", tensors.grad_up).like(gate).output().rows();
  kSwiglu.run(&SwigluKernels::backward, call, gate.device(), execution);
}

}  // namespace warpsmith
