#include "ffi/records.hpp"

namespace warpsmith::ffi {
namespace {

struct Tensors {
  QuantFormat x_format;
  Index rows;
  Index columns;
  TensorView x_data;
  TensorView x_scales;
  TensorView grad_y;
  OptionalTensor row_scale;
  QuantFormat rowwise;
  QuantFormat columnwise;
  TensorView rowwise_data;
  TensorView rowwise_scales;
  OptionalTensor columnwise_data;
  OptionalTensor columnwise_scales;
  OptionalTensor y_data;
  OptionalTensor y_scales;
  OptionalTensor row_dots;

  void run(const QuantFormat& y_format, const GluOptions& options, std::string_view backend,
           const OptionalTensor& grad_floats = {}, const OptionalTensor& y_floats = {}) const {
    glu_backward_quantize({.preactivation = {x_format, rows, columns, x_data, x_scales},
                           .grad_y = grad_y,
                           .row_scale = row_scale,
                           .grad_rowwise = {rowwise, rows, columns, rowwise_data, rowwise_scales},
                           .grad_columnwise = {columnwise, rows, columns, columnwise_data, columnwise_scales},
                           .scaled_y = {y_format, rows, columns / 2, y_data, y_scales},
                           .row_dots = row_dots,
                           .grad_floats = grad_floats,
                           .scaled_y_floats = y_floats},
                          options, execution_on(x_data, backend));
  }
};

}  // namespace

WS_RECORD(Tensors, x_format, rows, columns, x_data, x_scales, grad_y, row_scale, rowwise, columnwise, rowwise_data,
          rowwise_scales, columnwise_data, columnwise_scales, y_data, y_scales, row_dots)

// SiLU with no gate_scale, all three casts in blocks of 128, and no floats.
WS_ENTRY(glu_backward_quantize, const Tensors& tensors, bool interleaved, float alpha, float limit, float up_offset,
         std::string_view backend) {
  tensors.run(tensors.columnwise, {interleaved, alpha, limit, up_offset}, backend);
}

WS_ENTRY(any_glu_backward_quantize, const Tensors& tensors, const QuantFormat& y_format,
         const OptionalTensor& grad_floats, const OptionalTensor& y_floats, const GluOptions& options,
         std::string_view backend) {
  tensors.run(y_format, options, backend, grad_floats, y_floats);
}

}  // namespace warpsmith::ffi
