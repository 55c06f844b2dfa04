#include "ffi/export.hpp"
#include "ffi/format.hpp"

// A quantized tensor crosses as its format, rows, columns, data, scales and amax.

namespace warpsmith::ffi {
namespace {

std::optional<Groups> optional_groups(const OptionalTensor& bounds, Index alignment, bool masked) {
  if (!bounds) return std::nullopt;
  return Groups{*bounds, alignment, masked};
}

/// Gives `Finish(product, rest...)` the parameters of a product, after its own. `a` is floats if it has no format.
template <auto Finish>
struct WithProduct;

template <class... Rest, Index (*Finish)(const ScaledProduct&, const Execution&, Rest...)>
struct WithProduct<Finish> {
  static Index call(Rest... rest, const OptionalFormat& a_format, Index a_rows, Index a_columns,
                    const TensorView& a, const OptionalTensor& a_scales, const OptionalTensor& a_amax,
                    const QuantFormat& b_format, Index b_rows, Index b_columns, const TensorView& b,
                    const TensorView& b_scales, const OptionalTensor& b_amax, bool transposes_b, Index matrix_rows,
                    const OptionalTensor& bounds, Index alignment, bool masked, const OptionalTensor& gather,
                    const OptionalTensor& bias, const OptionalTensor& alpha, std::string_view backend,
                    const OptionalTensor& workspace) {
    ScaledProduct product{a,
                          {b_format, b_rows, b_columns, b, b_scales, b_amax},
                          transposes_b,
                          matrix_rows,
                          optional_groups(bounds, alignment, masked),
                          gather,
                          bias,
                          alpha,
                          workspace};
    if (a_format) product.a = Quantized{*a_format, a_rows, a_columns, a, a_scales, a_amax};
    return Finish(product, execution_on(b, backend), rest...);
  }
};

Index store(const ScaledProduct& product, const Execution& execution, const TensorView& out) {
  return scaled_mm(product, out, execution);
}

Index scatter(const ScaledProduct& product, const Execution& execution, const TensorView& out,
              const TensorView& targets, const OptionalTensor& row_scale) {
  return scaled_mm_scatter(product, {targets, row_scale, out}, execution);
}

Index glu(const ScaledProduct& product, const Execution& execution, const TensorView& y,
          const OptionalTensor& preactivation, bool interleaved, float glu_alpha, float limit, float up_offset) {
  return scaled_mm_glu(product, {y, preactivation}, {interleaved, glu_alpha, limit, up_offset}, execution);
}

Index glu_cast(const ScaledProduct& product, const Execution& execution, Index rows, Index columns,
               const QuantFormat& format, const TensorView& data, const TensorView& scales,
               const OptionalTensor& amax, const OptionalFormat& kept_format, const OptionalTensor& kept_data,
               const OptionalTensor& kept_scales, const OptionalTensor& kept_amax, bool interleaved,
               float glu_alpha, float limit, float up_offset) {
  QuantizedGlu tensors{{format, rows, columns, data, scales, amax}};
  if (kept_format) tensors.preactivation = {*kept_format, rows, 2 * columns, kept_data, kept_scales, kept_amax};
  return scaled_mm_glu_quantize(product, tensors, {interleaved, glu_alpha, limit, up_offset}, execution);
}

Index glu_backward(const ScaledProduct& product, const Execution& execution, const TensorView& grad_preactivation,
                   const TensorView& scaled_y, const TensorView& row_dots, const TensorView& preactivation,
                   const TensorView& row_scale, bool interleaved, float glu_alpha, float limit, float up_offset) {
  return scaled_mm_glu_backward(product, {preactivation, row_scale, grad_preactivation, scaled_y, row_dots},
                                {interleaved, glu_alpha, limit, up_offset}, execution);
}

Index weight_gradient(const TensorView& out, const OptionalTensor& out_pointers, bool accumulate,
                      const QuantFormat& a_format, Index a_rows, Index a_columns, const TensorView& a,
                      const TensorView& a_scales, const OptionalTensor& a_amax, const QuantFormat& b_format,
                      Index b_rows, Index b_columns, const TensorView& b, const TensorView& b_scales,
                      const OptionalTensor& b_amax, const OptionalTensor& bounds, Index alignment, bool masked,
                      const OptionalTensor& a_scale, const OptionalTensor& b_scale, bool scales_by_group,
                      std::string_view backend, const OptionalTensor& workspace) {
  return scaled_weight_gradient({{a_format, a_rows, a_columns, a, a_scales, a_amax},
                                 {b_format, b_rows, b_columns, b, b_scales, b_amax},
                                 optional_groups(bounds, alignment, masked),
                                 a_scale,
                                 b_scale,
                                 scales_by_group,
                                 out,
                                 out_pointers,
                                 workspace},
                                accumulate, execution_on(b, backend));
}

}  // namespace

WS_EXPORT(scaled_mm, WithProduct<store>::call)
WS_EXPORT(scaled_mm_scatter, WithProduct<scatter>::call)
WS_EXPORT(scaled_mm_glu, WithProduct<glu>::call)
WS_EXPORT(scaled_mm_glu_quantize, WithProduct<glu_cast>::call)
WS_EXPORT(scaled_mm_glu_backward, WithProduct<glu_backward>::call)
WS_EXPORT(scaled_weight_gradient, weight_gradient)

}  // namespace warpsmith::ffi
