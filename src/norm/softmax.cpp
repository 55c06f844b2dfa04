#include "norm/softmax.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"
#include "warpsmith/norm.hpp"

namespace warpsmith {
namespace {

const Op<SoftmaxKernels> kSoftmax("softmax",
                                  {{&kCpuBackend, &kSoftmaxCpu},
                                   WS_IF_CUDA({&kCudaBackend, &kSoftmaxCuda}, {&kSm90Backend, &kSoftmaxSm90})});

}  // namespace

void softmax_forward(const TensorView& x, const TensorView& y, const Execution& execution) {
  const Arguments check(kSoftmax.name(), x.device());
  const SoftmaxForwardCall call{.x = check("x", x).floating().rows(), .y = check("y", y).like(x).output().rows()};
  kSoftmax.run(&SoftmaxKernels::forward, call, x.device(), execution);
}

void softmax_backward(const TensorView& grad_y, const TensorView& y, const TensorView& grad_x,
                      const Execution& execution) {
  const Arguments check(kSoftmax.name(), y.device());
  const SoftmaxBackwardCall call{.grad_y = check("grad_y", grad_y).like(y).rows(),
                                 .y = check("y", y).floating().rows(),
                                 .grad_x = check("grad_x", grad_x).like(y).output().rows()};
  kSoftmax.run(&SoftmaxKernels::backward, call, y.device(), execution);
}

}  // namespace warpsmith
