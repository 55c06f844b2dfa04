#include "ffi/choice.hpp"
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

Gelu to_gelu(std::string_view approximate) {
  using enum Gelu;
  return to_choice<Gelu>("geglu: approximate", approximate, {{"tanh", kTanh}, {"none", kErf}});
}

void gelu_forward(const TensorView& gate, const TensorView& up, const TensorView& y, std::string_view approximate,
                  std::string_view backend) {
  geglu_forward({gate, up, y}, {to_gelu(approximate)}, execution_on(gate, backend));
}

void gelu_backward(const TensorView& grad_y, const TensorView& gate, const TensorView& up,
                   const TensorView& grad_gate, const TensorView& grad_up, const OptionalTensor& y,
                   std::string_view approximate, std::string_view backend) {
  geglu_backward({grad_y, gate, up, grad_gate, grad_up, y}, {to_gelu(approximate)}, execution_on(gate, backend));
}

}  // namespace

WS_EXPORT(swiglu_forward, forward)
WS_EXPORT(swiglu_backward, backward)
WS_EXPORT(geglu_forward, gelu_forward)
WS_EXPORT(geglu_backward, gelu_backward)

}  // namespace warpsmith::ffi
