#include "quant/glu_backward.hpp"

#include "activation/glu_checks.hpp"
#include "core/registry.hpp"
#include "quant/fp8_blocks.hpp"
#include "quant/fused_output.hpp"
#include "warpsmith/glu_backward.hpp"

namespace warpsmith {
namespace quant {
namespace {

const Op<GluBackwardKernels> kBackward("glu_backward_quantize", {{&kCpuBackend, &kGluBackwardCpu},
                                                                 WS_IF_CUDA({&kCudaBackend, &kGluBackwardCuda})});

enum class Blocks : std::uint8_t { kRows, kColumns, kColumnsOrTiles };

void require_blocks(const Arguments& check, std::string_view name, const Encoded& e, Blocks blocks) {
  const bool down = blocks != Blocks::kRows;
  const bool takes_tiles = blocks == Blocks::kColumnsOrTiles;
  check.require((takes_tiles ? has_fp8_lines_or_tiles(e) : has_fp8_blocks(e)) && e.transposed == down, name,
                " has a format that is not fused here, expected E4M3 with float32 scales in blocks of ",
                takes_tiles ? "128 x 128 or " : "", down ? "128 x 1, with transposed data" : "1 x 128");
}

Encoded checked_cast(const Arguments& check, std::string_view name, const Quantized& tensor, Index rows,
                     Index columns, Blocks blocks) {
  if (blocks != Blocks::kRows && !tensor.data) return {};
  const Encoded cast = checked_fused_output(check, name, tensor, rows, columns);
  require_blocks(check, name, cast, blocks);
  check.require(scales_by_amax(cast), name,
                " has a format that is not fused here, expected the amax or ceil rule and no square");
  return cast;
}

}  // namespace
}  // namespace quant

void glu_backward_quantize(const GluBackwardQuantize& tensors, const GluOptions& options,
                           const Execution& execution) {
  using enum quant::Blocks;
  const Device device = quant::device_of(tensors.preactivation);
  const Arguments check(quant::kBackward.name(), device);
  check.require(!options.interleaved, "the gate and up are interleaved, expected all gate columns first");
  check_glu_options(check, options);

  const quant::Encoded x = quant::checked_input(check, "preactivation", tensors.preactivation);
  quant::require_blocks(check, "preactivation", x, kRows);
  const Index rows = x.lines;
  const Index width = x.steps / 2;
  check.require(x.steps % (Index{2} * quant::kWidestBlock) == 0, "preactivation has ", x.steps,
                " columns, expected a multiple of 256, so that the gate and up are whole blocks");
  check.require(quant::fits_32_bits(rows) && quant::fits_32_bits(x.steps), "preactivation has shape [", rows, ", ",
                x.steps, "], expected sizes below 2^30");
  const auto floats = [&](std::string_view name, const OptionalTensor& tensor, Index columns) {
    return as_matrix(check(name, tensor).dtype(DType::kBFloat16).shape({rows, columns}).output());
  };
  const quant::GluBackwardCall call{
      .preactivation = x,
      .grad_y = as_matrix(check("grad_y", tensors.grad_y).dtype(DType::kBFloat16).shape({rows, width})),
      .row_scale = check("row_scale", tensors.row_scale).dtype(DType::kFloat32).shape({rows}).vector(),
      .glu = options,
      .grad_rowwise = quant::checked_cast(check, "grad_rowwise", tensors.grad_rowwise, rows, x.steps, kRows),
      .grad_columnwise =
          quant::checked_cast(check, "grad_columnwise", tensors.grad_columnwise, rows, x.steps, kColumns),
      .scaled_y = quant::checked_cast(check, "scaled_y", tensors.scaled_y, rows, width, kColumnsOrTiles),
      .row_dots = as_matrix(check("row_dots", tensors.row_dots)
                                .dtype(DType::kFloat32)
                                .shape({rows, width / quant::kWidestBlock})
                                .output()),
      .grad_floats = floats("grad_floats", tensors.grad_floats, x.steps),
      .scaled_y_floats = floats("scaled_y_floats", tensors.scaled_y_floats, width)};
  quant::kBackward.run(&quant::GluBackwardKernels::backward, call, device, execution);
}

}  // namespace warpsmith
