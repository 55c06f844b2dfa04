#include "norm/rms_norm.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

Op<RmsNormKernels> make_op(std::string_view name) {
  return {
      name,
      {{&kCpuBackend, &kRmsNormCpu}, WS_IF_CUDA({&kCudaBackend, &kRmsNormCuda}, {&kSm90Backend, &kRmsNormSm90})}};
}

const Op<RmsNormKernels> kRmsNorm = make_op("rms_norm");
const Op<RmsNormKernels> kAddRmsNorm = make_op("add_rms_norm");

void check_options(const Arguments& check, const RmsNormOptions& options) {
  check.require_not_negative("eps", options.eps);
  check.require_finite("offset", options.offset);
}

const Op<RmsNormKernels>& op_for(const RmsNormBackward& tensors) {
  return tensors.grad_sum || tensors.grad_residual ? kAddRmsNorm : kRmsNorm;
}

RmsNormBackwardCall checked(const RmsNormBackward& tensors, const Arguments& check) {
  const TensorView& grad_y = tensors.grad_y;
  const TensorView& input = tensors.input;
  RmsNormBackwardCall call;
  call.grad_y = check("grad_y", grad_y).floating().rank(1, TensorView::kMaxRank).rows();
  call.input = check("input", input).dtype({grad_y.dtype(), DType::kFloat32}).shape(grad_y.shape()).rows();
  call.grad_sum = check("grad_sum", tensors.grad_sum).like(input).rows();
  call.weight = check("weight", tensors.weight).floating().shape({call.input.width}).vector();
  call.grad_x = check("grad_x", tensors.grad_x).like(grad_y).output().rows();
  call.grad_residual = check("grad_residual", tensors.grad_residual).like(input).output().rows();
  check.require(tensors.grad_residual.has_value() == (input.dtype() != grad_y.dtype()),
                "grad_residual must be given exactly when input is wider than grad_y");
  if (tensors.grad_weight) {
    check.require(tensors.weight.has_value(), "grad_weight is given, expected a weight with it");
    call.grad_weight =
        check("grad_weight", tensors.grad_weight).like(tensors.weight.value_or(input)).output().vector();
  }
  return call;
}

}  // namespace

void rms_norm_forward(const RmsNormForward& tensors, const RmsNormOptions& options, const Execution& execution) {
  const TensorView& x = tensors.x;
  const Op<RmsNormKernels>& op = tensors.residual ? kAddRmsNorm : kRmsNorm;
  const Arguments check(op.name(), x.device());
  check_options(check, options);
  check.require(tensors.residual.has_value() == tensors.sum.has_value(), "residual and sum must come together");

  RmsNormForwardCall call{.options = options, .adds = tensors.residual.has_value()};
  call.x = check("x", x).floating().rank(1, TensorView::kMaxRank).rows();
  call.residual = check("residual", tensors.residual).dtype({x.dtype(), DType::kFloat32}).shape(x.shape()).rows();
  call.weight = check("weight", tensors.weight).floating().shape({call.x.width}).vector();
  call.y = check("y", tensors.y).like(x).output().rows();
  call.sum = check("sum", tensors.sum).like(tensors.residual.value_or(x)).output().rows();
  op.run(&RmsNormKernels::forward, call, x.device(), execution);
}

Index rms_norm_workspace_bytes(const RmsNormBackward& tensors, const Execution& execution) {
  const Device device = tensors.grad_y.device();
  const Op<RmsNormKernels>& op = op_for(tensors);
  return op.run(&RmsNormKernels::workspace_bytes, checked(tensors, {op.name(), device}), device, execution);
}

void rms_norm_backward(const RmsNormBackward& tensors, const RmsNormOptions& options, const Execution& execution) {
  const Device device = tensors.grad_y.device();
  const Op<RmsNormKernels>& op = op_for(tensors);
  const Arguments check(op.name(), device);
  check_options(check, options);
  RmsNormBackwardCall call = checked(tensors, check);
  call.options = options;
  const Index needed = op.run(&RmsNormKernels::workspace_bytes, call, device, execution);
  call.workspace = check("workspace", tensors.workspace).workspace(needed);
  op.run(&RmsNormKernels::backward, call, device, execution);
}

}  // namespace warpsmith
