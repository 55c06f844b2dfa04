#include "routing/expand.hpp"

#include "core/registry.hpp"
#include "routing/arguments.hpp"

namespace warpsmith {
namespace {

const Op<ExpandKernels> kExpand("expand", {{&kCpuBackend, &kExpandCpu}, WS_IF_CUDA({&kCudaBackend, &kExpandCuda})});

// An output whose rows or whose columns are contiguous.
Matrix checked_output(const Arguments& check, const TensorView& y) {
  if (y.stride(1) == 1) return as_matrix(check("y", y).output());
  const TensorView transposed = with_last_axes_swapped(y);
  check("the transpose of y", transposed).output();
  return as_matrix(check("y", y));
}

void check_mapping(const Arguments& check, const ExpandCall& call, Device device, void* stream) {
  const std::vector<int> uses = checked_uses(check, call.positions, call.y.rows, device, stream);
  const HostTable owners(call.pos_to_expert, call.y.rows, device, stream);
  for (Index row = 0; row < call.y.rows; ++row) {
    const int expected = owners(row) >= 0 ? 1 : 0;
    check.require(uses[row] == expected, "token_topk_to_pos points at row ", row, " ", uses[row],
                  " times, expected ", expected, " since pos_to_expert[", row, "] is ", owners(row));
  }
}

}  // namespace

void expand(const Expand& tensors, const Execution& execution) {
  const Device device = tensors.x.device();
  const Arguments check(kExpand.name(), device);
  ExpandCall call{as_matrix(check("x", tensors.x).sized()),
                  as_matrix(check("token_topk_to_pos", tensors.token_topk_to_pos).dtype(DType::kInt32)),
                  check("pos_to_expert", tensors.pos_to_expert).dtype(DType::kInt32).rank(1, 1).vector()};
  check("token_topk_to_pos", tensors.token_topk_to_pos).shape({call.x.rows, call.positions.columns});
  check("y", tensors.y).dtype(call.x.dtype).shape({tensors.pos_to_expert.numel(), call.x.columns});
  call.y = checked_output(check, tensors.y);
  if (checks_values(device)) check_mapping(check, call, device, execution.stream);
  kExpand.run(&ExpandKernels::forward, call, device, execution);
}

}  // namespace warpsmith
