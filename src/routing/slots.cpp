#include "routing/slots.hpp"

#include "core/registry.hpp"
#include "routing/arguments.hpp"

namespace warpsmith {
namespace {

const Op<SlotKernels> kNormalize("normalize_weight",
                                 {{&kCpuBackend, &kSlotsCpu}, WS_IF_CUDA({&kCudaBackend, &kSlotsCuda})});
const Op<SlotKernels> kMaskByTp("mask_by_tp",
                                {{&kCpuBackend, &kSlotsCpu}, WS_IF_CUDA({&kCudaBackend, &kSlotsCuda})});
const Op<SlotKernels> kUnique("unique_groups",
                              {{&kCpuBackend, &kSlotsCpu}, WS_IF_CUDA({&kCudaBackend, &kSlotsCuda})});

}  // namespace

void normalize_weight_forward(const TensorView& weights, const TensorView& denominator,
                              const TensorView& normalized, const Execution& execution) {
  const Arguments check(kNormalize.name(), weights.device());
  const Matrix in = as_matrix(check("weights", weights).floating());
  const NormalizeCall call{
      in, check("denominator", denominator).dtype(DType::kFloat32).shape({in.rows}).output().vector(),
      as_matrix(check("normalized", normalized).like(weights).output())};
  kNormalize.run(&SlotKernels::normalize, call, weights.device(), execution);
}

void normalize_weight_backward(const OptionalTensor& grad_denominator, const OptionalTensor& grad_normalized,
                               const TensorView& weights, const TensorView& grad_weights,
                               const Execution& execution) {
  const Arguments check(kNormalize.name(), weights.device());
  const Matrix in = as_matrix(check("weights", weights).floating());
  const NormalizeGradientCall call{in,
                                   check("grad_denominator", grad_denominator).floating().shape({in.rows}).vector(),
                                   as_matrix(check("grad_normalized", grad_normalized).like(weights)),
                                   as_matrix(check("grad_weights", grad_weights).like(weights).output())};
  kNormalize.run(&SlotKernels::normalize_gradient, call, weights.device(), execution);
}

void mask_by_tp(const TensorView& ids, const TensorView& out, Index experts, const Sharding& sharding,
                const Execution& execution) {
  const Arguments check(kMaskByTp.name(), ids.device());
  const ShardCall call{as_ids(check("ids", ids)), as_matrix(check("out", out).like(ids).output()),
                       checked_shard(check, experts, sharding)};
  kMaskByTp.run(&SlotKernels::shard, call, ids.device(), execution);
}

void unique_groups(const TensorView& ids, const TensorView& out, const Execution& execution) {
  const Arguments check(kUnique.name(), ids.device());
  const UniqueCall call{as_ids(check("ids", ids)), as_matrix(check("out", out).like(ids).output())};
  kUnique.run(&SlotKernels::unique, call, ids.device(), execution);
}

}  // namespace warpsmith
