#include "core/base.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

Casting to_casting(std::string_view mode) {
  if (mode == "gemma") return Casting::kGemma;
  if (mode == "llama") return Casting::kLlama;
  if (mode == "none") return Casting::kNone;
  fail(ErrorKind::kValue, "rms_norm: casting_mode is '", mode, "', expected 'gemma', 'llama' or 'none'");
}

void forward(const TensorView& x, const OptionalTensor& residual, const OptionalTensor& weight, const TensorView& y,
             const OptionalTensor& sum, float eps, float offset, std::string_view casting,
             std::string_view backend) {
  rms_norm_forward({x, residual, weight, y, sum}, {eps, offset, to_casting(casting)}, execution_on(x, backend));
}

Index workspace_bytes(const TensorView& grad_y, const OptionalTensor& grad_sum, const TensorView& input,
                      const OptionalTensor& weight, const TensorView& grad_x, const OptionalTensor& grad_residual,
                      const OptionalTensor& grad_weight, std::string_view backend) {
  return rms_norm_workspace_bytes({grad_y, grad_sum, input, weight, grad_x, grad_residual, grad_weight},
                                  execution_on(grad_y, backend));
}

void backward(const TensorView& grad_y, const OptionalTensor& grad_sum, const TensorView& input,
              const OptionalTensor& weight, const TensorView& grad_x, const OptionalTensor& grad_residual,
              const OptionalTensor& grad_weight, const OptionalTensor& workspace, float eps, float offset,
              std::string_view casting, std::string_view backend) {
  rms_norm_backward({grad_y, grad_sum, input, weight, grad_x, grad_residual, grad_weight, workspace},
                    {eps, offset, to_casting(casting)}, execution_on(grad_y, backend));
}

}  // namespace

WS_EXPORT(rms_norm_forward, forward)
WS_EXPORT(rms_norm_workspace_bytes, workspace_bytes)
WS_EXPORT(rms_norm_backward, backward)

}  // namespace warpsmith::ffi
