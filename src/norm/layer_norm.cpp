#include "norm/layer_norm.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"
#include "warpsmith/norm.hpp"

namespace warpsmith {
namespace {

const Op<LayerNormKernels> kLayerNorm("layer_norm", {{&kCpuBackend, &kLayerNormCpu},
                                                     WS_IF_CUDA({&kCudaBackend, &kLayerNormCuda},
                                                                {&kSm90Backend, &kLayerNormSm90})});

Rows checked_x(Argument x) { return x.floating().rank(1, TensorView::kMaxRank).rows(); }

float checked_eps(const Arguments& check, const LayerNormOptions& options) {
  check.require_not_negative("eps", options.eps);
  return options.eps;
}

LayerNormBackwardCall checked(const LayerNormBackward& tensors, const Arguments& check) {
  const Rows x = checked_x(check("x", tensors.x));
  return {.x = x,
          .grad_y = check("grad_y", tensors.grad_y).like(tensors.x).rows(),
          .weight = check("weight", tensors.weight).floating().shape({x.width}).vector(),
          .grad_x = check("grad_x", tensors.grad_x).like(tensors.x).output().rows(),
          .grad_weight = check("grad_weight", tensors.grad_weight).floating().shape({x.width}).output().vector(),
          .grad_bias = check("grad_bias", tensors.grad_bias).floating().shape({x.width}).output().vector()};
}

}  // namespace

void layer_norm_forward(const LayerNormForward& tensors, const LayerNormOptions& options,
                        const Execution& execution) {
  const Device device = tensors.x.device();
  const Arguments check(kLayerNorm.name(), device);
  const Rows x = checked_x(check("x", tensors.x));
  const LayerNormForwardCall call{.x = x,
                                  .weight = check("weight", tensors.weight).floating().shape({x.width}).vector(),
                                  .bias = check("bias", tensors.bias).floating().shape({x.width}).vector(),
                                  .y = check("y", tensors.y).like(tensors.x).output().rows(),
                                  .eps = checked_eps(check, options)};
  kLayerNorm.run(&LayerNormKernels::forward, call, device, execution);
}

Index layer_norm_workspace_bytes(const LayerNormBackward& tensors, const Execution& execution) {
  const Device device = tensors.x.device();
  return kLayerNorm.run(&LayerNormKernels::workspace_bytes, checked(tensors, {kLayerNorm.name(), device}), device,
                        execution);
}

void layer_norm_backward(const LayerNormBackward& tensors, const LayerNormOptions& options,
                         const Execution& execution) {
  const Device device = tensors.x.device();
  const Arguments check(kLayerNorm.name(), device);
  LayerNormBackwardCall call = checked(tensors, check);
  call.eps = checked_eps(check, options);
  const Index needed = kLayerNorm.run(&LayerNormKernels::workspace_bytes, call, device, execution);
  call.workspace = check("workspace", tensors.workspace).workspace(needed);
  kLayerNorm.run(&LayerNormKernels::backward, call, device, execution);
}

}  // namespace warpsmith
