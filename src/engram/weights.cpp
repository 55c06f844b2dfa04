#include "engram/weights.hpp"

#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "warpsmith/engram.hpp"

namespace warpsmith {
namespace {

using namespace engram;

const WeightKernels kWeightsCpu{cpu_pass, cpu_pass};
const Op<WeightKernels> kWeights("engram_weights",
                                 {{&kCpuBackend, &kWeightsCpu}, WS_IF_CUDA({&kCudaBackend, &kWeightsCuda})});

}  // namespace

void engram_fused_weight(const TensorView& weight_hidden, const TensorView& weight_embed, const TensorView& weight,
                         const Execution& execution) {
  const Arguments check(kWeights.name(), weight_hidden.device());
  const auto shape = weight_hidden.shape();
  const FusedWeightCall call{as_matrix(check("weight_hidden", weight_hidden).floating()),
                             as_matrix(check("weight_embed", weight_embed).floating().shape(shape)),
                             as_matrix(check("weight", weight).dtype(DType::kFloat32).shape(shape).output())};
  kWeights.run(&WeightKernels::fuse, call, weight_hidden.device(), execution);
}

void engram_grad_w_reduce(const EngramWeightReduce& tensors, bool accumulate, const Execution& execution) {
  const Device device = tensors.partials.device();
  const Arguments check(kWeights.name(), device);
  check("partials", tensors.partials).dtype(DType::kFloat32).rank(3, 3);
  const auto shape = tensors.partials.shape().subspan(1);
  const WeightReduceCall call{as_matrix(check("weight_hidden", tensors.weight_hidden).floating().shape(shape)),
                              as_matrix(check("weight_embed", tensors.weight_embed).floating().shape(shape)),
                              as_streams(tensors.partials),
                              tensors.partials.size(0),
                              as_matrix(check("grad_hidden", tensors.grad_hidden).floating().shape(shape).output()),
                              as_matrix(check("grad_embed", tensors.grad_embed).floating().shape(shape).output()),
                              accumulate};
  kWeights.run(&WeightKernels::reduce, call, device, execution);
}

}  // namespace warpsmith
