#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

void forward(const TensorView& gate, const TensorView& up, const TensorView& y, float gate_multiplier,
             float down_multiplier, std::string_view backend) {
  swiglu_forward({gate, up, y}, {gate_multiplier, down_multiplier}, execution_on(gate, backend));
}

void backward(const TensorView& grad_y, const TensorView& gate, const TensorView& up, const TensorView& grad_gate,
              const TensorView& grad_up, const OptionalTensor& y, float gate_multiplier, float down_multiplier,
              std::string_view backend) {
  swiglu_backward({grad_y, gate, up, grad_gate, grad_up, y}, {gate_multiplier, down_multiplier},
                  execution_on(gate, backend));
}

}  // namespace

WS_EXPORT(swiglu_forward, forward)
WS_EXPORT(swiglu_backward, backward)

}  // namespace warpsmith::ffi
