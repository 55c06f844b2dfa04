#include "engram/gate.hpp"

#include "core/registry.hpp"

namespace warpsmith {
namespace {

using namespace engram;

const Op<GateKernels> kGate("engram_gate", {{&kCpuBackend, &kGateCpu}, WS_IF_CUDA({&kCudaBackend, &kGateCuda})});

template <class Tensors>
GateInputs checked_inputs(const Arguments& check, const Tensors& tensors, const EngramGateOptions& options) {
  const Extent extent = checked_extent(check, "x", tensors.x);
  check("k", tensors.k).floating().shape(tensors.x.shape());
  check("v", tensors.v).dtype(tensors.k.dtype()).shape({extent.tokens, extent.width});
  check("weight", tensors.weight).dtype(DType::kFloat32).shape({extent.streams, extent.width});
  check.require_not_negative("eps", options.eps);
  check.require_not_negative("clamp", options.clamp);
  check.require_not_negative("norm_eps", options.norm_eps);
  const auto width = static_cast<double>(extent.width);
  return {extent,
          as_streams(tensors.x),
          as_streams(tensors.k),
          as_streams(tensors.v),
          as_streams(tensors.weight),
          checked_statistics(check, tensors.statistics, extent),
          checked_inverse_rms(check, tensors.inverse_rms, extent),
          options,
          static_cast<float>(1 / width),
          static_cast<float>(1 / std::sqrt(width))};
}

}  // namespace

void engram_gate_forward(const EngramGateForward& tensors, const EngramGateOptions& options,
                         const Execution& execution) {
  const Arguments check(kGate.name(), tensors.x.device());
  const GateInputs inputs = checked_inputs(check, tensors, options);
  check("y", tensors.y).like(tensors.x).output();
  kGate.run(&GateKernels::forward, GateCall{inputs, as_streams(tensors.y)}, tensors.x.device(), execution);
}

Index engram_gate_workspace_bytes(const TensorView& x, const Execution& execution) {
  const Extent extent = checked_extent({kGate.name(), x.device()}, "x", x);
  return kGate.run(&GateKernels::workspace_bytes, extent, x.device(), execution);
}

void engram_gate_backward(const EngramGateBackward& tensors, const EngramGateOptions& options,
                          const Execution& execution) {
  const Arguments check(kGate.name(), tensors.x.device());
  const GateInputs inputs = checked_inputs(check, tensors, options);
  check.require(tensors.inverse_rms.has_value() == tensors.grad_normed.has_value(),
                "one of inverse_rms and grad_normed is given, expected both or neither");
  check("grad_y", tensors.grad_y).like(tensors.x);
  check("grad_normed", tensors.grad_normed).like(tensors.k);
  check("grad_x", tensors.grad_x).like(tensors.x).output();
  check("grad_k", tensors.grad_k).like(tensors.k).output();
  check("grad_v", tensors.grad_v).like(tensors.v).output();
  const GateGradientCall call{
      inputs,
      as_streams(tensors.grad_y),
      as_streams(tensors.grad_normed),
      as_streams(tensors.grad_x),
      as_streams(tensors.grad_k),
      as_streams(tensors.grad_v),
      check("grad_weight", tensors.grad_weight).like(tensors.weight).contiguous<float>(),
      check("workspace", tensors.workspace).workspace(engram_gate_workspace_bytes(tensors.x, execution))};
  kGate.run(&GateKernels::backward, call, tensors.x.device(), execution);
}

}  // namespace warpsmith
