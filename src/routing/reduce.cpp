#include "routing/reduce.hpp"

#include "core/registry.hpp"
#include "routing/arguments.hpp"

namespace warpsmith {
namespace {

const Op<ReduceKernels> kReduce("reduce", {{&kCpuBackend, &kReduceCpu}, WS_IF_CUDA({&kCudaBackend, &kReduceCuda})});

SlotSumCall checked(const Arguments& check, const ReduceInputs& inputs) {
  const Matrix x = as_matrix(check("x", inputs.x).floating());
  return {x, as_matrix(check("token_topk_to_pos", inputs.token_topk_to_pos).dtype(DType::kInt32)),
          as_matrix(check("weights", inputs.weights).floating().shape(inputs.token_topk_to_pos.shape())),
          check("row_scales", inputs.row_scales).dtype(DType::kFloat32).shape({x.rows}).vector(),
          check("scale", inputs.scale).dtype(DType::kFloat32).shape({1}).vector()};
}

}  // namespace

void reduce_forward(const ReduceInputs& inputs, const TensorView& y, const Execution& execution) {
  const Device device = inputs.x.device();
  const Arguments check(kReduce.name(), device);
  SlotSumCall call = checked(check, inputs);
  call.y = as_matrix(check("out", y)
                         .dtype({call.x.dtype, DType::kFloat8E4M3})
                         .shape({call.positions.rows, call.x.columns})
                         .output());
  if (checks_values(device)) checked_uses(check, call.positions, call.x.rows, device, execution.stream);
  kReduce.run(&ReduceKernels::forward, call, device, execution);
}

void reduce_backward(const ReduceInputs& inputs, const ReduceGradients& gradients, const Execution& execution) {
  const Device device = inputs.x.device();
  const Arguments check(kReduce.name(), device);
  SlotSumCall call = checked(check, inputs);
  call.grad_y =
      as_matrix(check("grad_y", gradients.grad_y).dtype(call.x.dtype).shape({call.positions.rows, call.x.columns}));
  call.uses = check("uses", gradients.uses).dtype(DType::kInt32).shape({call.x.rows}).output().contiguous<int>();
  call.grad_x = as_matrix(check("grad_x", gradients.grad_x).like(inputs.x).output());
  call.grad_weights = as_matrix(
      check("grad_weights", gradients.grad_weights).floating().shape(inputs.token_topk_to_pos.shape()).output());
  if (checks_values(device)) {
    const std::vector<int> uses = checked_uses(check, call.positions, call.x.rows, device, execution.stream);
    for (Index row = 0; row < call.x.rows; ++row) {
      check.require(uses[row] <= 1, "token_topk_to_pos points at row ", row, " ", uses[row],
                    " times, expected at most once in a backward pass");
    }
  }
  kReduce.run(&ReduceKernels::backward, call, device, execution);
}

}  // namespace warpsmith
