#include "engram/conv.hpp"

#include "core/registry.hpp"

namespace warpsmith {
namespace {

using namespace engram;

const Op<ConvKernels> kConv("engram_conv", {{&kCpuBackend, &kConvCpu}, WS_IF_CUDA({&kCudaBackend, &kConvCuda})});

ConvInputs checked_inputs(const Arguments& check, const EngramConvolution& tensors) {
  check("v", tensors.v).floating().rank(2, 2);
  check("filter", tensors.filter).dtype(DType::kFloat32);
  const auto [taps, streams, width] = checked_extent(check, "filter", tensors.filter);
  check.require_between("the filter's number of taps", taps, 1, kEngramMaxTaps);
  check.require_between("dilation", tensors.dilation, 1);
  const Extent extent{tensors.v.size(0), streams, width};
  check("v", tensors.v).shape({extent.tokens, width});
  return {extent,
          as_streams(tensors.v),
          checked_statistics(check, tensors.statistics, extent),
          checked_inverse_rms(check, tensors.inverse_rms, extent),
          as_streams(tensors.filter),
          check("depth", tensors.depth).dtype(DType::kInt32).shape({extent.tokens}).contiguous<int>(),
          taps,
          tensors.dilation};
}

}  // namespace

void engram_conv_forward(const EngramConvolution& convolution, const TensorView& x, const TensorView& y,
                         const Execution& execution) {
  const Arguments check(kConv.name(), x.device());
  const ConvInputs inputs = checked_inputs(check, convolution);
  check("x", x).floating().shape({inputs.extent.tokens, inputs.extent.streams, inputs.extent.width});
  check("y", y).like(x).output();
  kConv.run(&ConvKernels::forward, ConvCall{inputs, as_streams(x), as_streams(y)}, x.device(), execution);
}

Index engram_conv_workspace_bytes(const EngramConvolution& convolution, const Execution& execution) {
  const Device device = convolution.v.device();
  return kConv.run(&ConvKernels::workspace_bytes, checked_inputs({kConv.name(), device}, convolution), device,
                   execution);
}

void engram_conv_backward(const EngramConvolution& convolution, const TensorView& grad_y,
                          const TensorView& grad_normed, const TensorView& grad_filter, const TensorView& workspace,
                          const Execution& execution) {
  const Arguments check(kConv.name(), grad_y.device());
  const ConvInputs inputs = checked_inputs(check, convolution);
  check("grad_y", grad_y).floating().shape({inputs.extent.tokens, inputs.extent.streams, inputs.extent.width});
  check("grad_normed", grad_normed).dtype(inputs.v.dtype).shape(grad_y.shape()).output();
  const ConvGradientCall call{
      inputs, as_streams(grad_y), as_streams(grad_normed),
      check("grad_filter", grad_filter).like(convolution.filter).contiguous<float>(),
      check("workspace", workspace).workspace(engram_conv_workspace_bytes(convolution, execution))};
  kConv.run(&ConvKernels::backward, call, grad_y.device(), execution);
}

}  // namespace warpsmith
