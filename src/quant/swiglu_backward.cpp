#include "quant/swiglu_backward.hpp"

#include "core/registry.hpp"

namespace warpsmith {
namespace quant {
namespace {

const Op<SwigluBackwardKernels> kBackward("swiglu_backward_quantize",
                                          {{&kCpuBackend, &kSwigluBackwardCpu},
                                           WS_IF_CUDA({&kCudaBackend, &kSwigluBackwardCuda})});

Encoded checked_cast(const Arguments& check, const Quantized& tensor, const Encoded& x) {
  constexpr std::string_view kName = "quantized_grad_x";
  check.require(tensor.data && tensor.scales, kName, " lacks its data or its scales, expected both");
  check.require(tensor.rows == x.lines && tensor.columns == x.steps, kName, " has shape [", tensor.rows, ", ",
                tensor.columns, "], expected [", x.lines, ", ", x.steps, "]");
  const Encoded cast = checked_encoded(check, kName, tensor, true);
  check.require(cast.in_row_blocks() && !cast.whole_lines() && !cast.two_level() && !cast.lossless(), kName,
                " has a format that is not fused here, expected blocks of 1 x G under an amax of their own");
  check.require(x.steps / 2 % tensor.format.block_columns == 0, "grad_y has ", x.steps / 2,
                " columns, expected a multiple of ", tensor.format.block_columns,
                ", so that no block spans the gradients of the gate and of up");
  return cast;
}

}  // namespace
}  // namespace quant

void swiglu_backward_quantize(const SwigluBackwardQuantize& tensors, float limit, const Execution& execution) {
  const Device device = quant::device_of(tensors.x);
  const Arguments check(quant::kBackward.name(), device);
  const quant::Encoded x = quant::checked_input(check, "x", tensors.x);
  check.require(!x.transposed, "x has transposed data, expected it by rows");
  check.require(x.steps % 2 == 0, "x has ", x.steps,
                " columns, expected an even number, since it holds the gate and then up");
  check.require(tensors.grad_weights.has_value() == tensors.weights.has_value(),
                "one of weights and grad_weights came alone, expected both");
  const Index width = x.steps / 2;
  quant::SwigluBackwardCall call{
      .x = x,
      .grad_y = as_matrix(check("grad_y", tensors.grad_y).floating().shape({x.lines, width})),
      .weights = quant::RowWeights::checked(check, tensors.slots, tensors.weights, x.lines, true, execution.stream),
      .limit = quant::checked_limit(check, limit),
      .y = as_matrix(check("y", tensors.y).floating().shape({x.lines, width}).output()),
      .grad_x = as_matrix(check("grad_x", tensors.grad_x).floating().shape({x.lines, x.steps}).output())};
  if (tensors.weights) {
    call.grad_weights = as_matrix(check("grad_weights", tensors.grad_weights).like(*tensors.weights).output());
  }
  if (tensors.quantized_grad_x) call.cast = quant::checked_cast(check, *tensors.quantized_grad_x, x);
  quant::kBackward.run(&quant::SwigluBackwardKernels::backward, call, device, execution);
}

}  // namespace warpsmith
