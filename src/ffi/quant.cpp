#include "ffi/format.hpp"

namespace warpsmith::ffi {
namespace {

void check(const QuantFormat& format) { check_format(format); }

// `x` is the data if `x_format` is given. `rows` and `columns` are those of both outputs.
void cast(const TensorView& x, const OptionalFormat& x_format, Index x_rows, Index x_columns,
          const OptionalTensor& x_scales, const OptionalTensor& x_amax, const OptionalTensor& gather, bool swiglu,
          float limit, bool round_to_bfloat16, const OptionalTensor& slots, const OptionalTensor& weights,
          const OptionalTensor& experts, const OptionalTensor& clamp_counts, Index rows, Index columns,
          const QuantFormat& format, const OptionalTensor& data, const OptionalTensor& scales,
          const OptionalTensor& amax, const OptionalFormat& second_format, const OptionalTensor& second_data,
          const OptionalTensor& second_scales, const OptionalTensor& second_amax,
          const OptionalTensor& random_state, const OptionalTensor& skip, bool given_scales, bool given_amax,
          std::string_view backend) {
  Quantize tensors{.x = x,
                   .y = {format, rows, columns, data, scales, amax},
                   .gather = gather,
                   .random_state = random_state,
                   .skip = skip};
  if (x_format) tensors.x = Quantized{*x_format, x_rows, x_columns, x, x_scales, x_amax};
  if (second_format) tensors.second = {*second_format, rows, columns, second_data, second_scales, second_amax};
  if (swiglu) tensors.swiglu = {limit, round_to_bfloat16, slots, weights, experts, clamp_counts};
  quantize(tensors, {given_scales, given_amax}, execution_on(x, backend));
}

void cast_back(const QuantFormat& format, Index rows, Index columns, const TensorView& data,
               const TensorView& scales, const OptionalTensor& amax, const TensorView& y,
               std::string_view backend) {
  dequantize({format, rows, columns, data, scales, amax}, y, execution_on(data, backend));
}

void swiglu_backward_cast(const QuantFormat& x_format, Index rows, Index columns, const TensorView& x_data,
                          const TensorView& x_scales, const OptionalTensor& x_amax, const TensorView& grad_y,
                          const OptionalTensor& slots, const OptionalTensor& weights, float limit,
                          const TensorView& y, const TensorView& grad_x, const OptionalFormat& format,
                          const OptionalTensor& data, const OptionalTensor& scales,
                          const OptionalTensor& grad_weights, std::string_view backend) {
  SwigluBackwardQuantize tensors{
      {x_format, rows, columns, x_data, x_scales, x_amax}, grad_y, slots, weights, y, grad_x, {}, grad_weights};
  if (format) tensors.quantized_grad_x = {*format, rows, columns, data, scales};
  swiglu_backward_quantize(tensors, limit, execution_on(x_data, backend));
}

void draw(const TensorView& state, const TensorView& words, std::string_view backend) {
  philox(state, words, execution_on(state, backend));
}

void round(const TensorView& x, const TensorView& random, const TensorView& codes, std::string_view backend) {
  round_stochastically(x, random, codes, execution_on(x, backend));
}

}  // namespace

WS_EXPORT(check_format, check)
WS_EXPORT(quantize, cast)
WS_EXPORT(dequantize, cast_back)
WS_EXPORT(swiglu_backward_quantize, swiglu_backward_cast)
WS_EXPORT(philox, draw)
WS_EXPORT(round_stochastically, round)

}  // namespace warpsmith::ffi
