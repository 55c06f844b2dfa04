#include "gemm/scaled/fp8_plan.hpp"

#include <bit>
#include <limits>

#include "activation/glu.hpp"

namespace warpsmith::scaled {
namespace {

constexpr int kDepthShift = std::countr_zero(unsigned{kFp8Depth});

/// `down` says that the sums run down the rows of the values.
std::optional<Fp8Scales> scales_along_sums(const quant::Encoded& e, bool down) {
  const bool as_stored = down == e.transposed;
  const int depth_shift = as_stored ? e.block.step_shift : e.block.line_shift;
  if (e.element != Element::kE4M3 || e.scaling.type != ScaleType::kFloat32 || depth_shift < kDepthShift ||
      e.grid.size() >= std::numeric_limits<unsigned>::max()) {
    return std::nullopt;
  }
  const ScaleGrid grid = as_stored ? e.grid : e.grid.transposed();
  return Fp8Scales{static_cast<float*>(e.scales), static_cast<unsigned>(grid.rows.stride),
                   depth_shift == kDepthShift ? static_cast<unsigned>(grid.columns.stride) : 0,
                   std::min(as_stored ? e.block.line_shift : e.block.step_shift, 31)};
}

Fp8Result fused_cast(const std::optional<quant::Encoded>& e) {
  if (!e || !e->in_row_blocks() || e->block.step_shift != kDepthShift || !e->regular) return {};
  const std::optional<Fp8Scales> scales = scales_along_sums(*e, false);
  return scales ? Fp8Result{e->data, e->pitch, *scales, e->scaling} : Fp8Result{};
}

}  // namespace

Fp8Plan plan_fp8(const Call& call) {
  const GemmCall& gemm = call.gemm;
  Fp8Plan plan;
  if (call.a) plan.a = scales_along_sums(*call.a, sums_down_a(call)).value_or(Fp8Scales{});
  plan.b = scales_along_sums(call.b, sums_down_b(call)).value_or(Fp8Scales{});
  if (plan.b.data != nullptr) plan.b.data += plan.b.offset(call.first_column, 0);
  if (gemm.groups.count > 1) {
    plan.b.group_lines = call.transposes_b ? call.stack_pitch : 0;
    plan.b.group_blocks = call.transposes_b ? 0 : call.stack_pitch / kFp8Depth;
  }
  plan.scales_columns = (Index{1} << plan.b.line_shift) < kPanel || plan.b.group_lines % kPanel != 0 ||
                        (gemm.pairs_panels() && gemm.out.columns % kPanel != 0);
  const Fp8Result y = fused_cast(call.y);
  const Fp8Result preactivation = fused_cast(call.preactivation);
  if (y.codes != nullptr && (!call.preactivation || preactivation.codes != nullptr) &&
      (gemm.pairs_panels() || gemm.epilogue == Epilogue::kExponentials) && gemm.out.columns % kFp8Depth == 0 &&
      gemm.out.dtype == DType::kBFloat16) {
    plan.y = y;
    plan.preactivation = preactivation;
  }
  return plan;
}

std::string fp8_objection(const Call& call) {
  const GemmCall& gemm = call.gemm;
  if (!call.a || !scales_along_sums(*call.a, sums_down_a(call)) || !scales_along_sums(call.b, sums_down_b(call))) {
    return "bfloat16 does not hold the operands' values, and they are not both E4M3 with float32 scales and blocks "
           "of 128 or more along the sums";
  }
  if (sums_down_b(call) && gemm.groups.count > 1 && call.stack_pitch % kFp8Depth != 0) {
    return "b's blocks along the sums span its matrices";
  }
  if (gemm.gather && gemm.a.columns % 16 != 0) return "gathered FP8 rows are not a multiple of 16 long";
  if (gemm.has_tail() && (gemm.out.dtype != DType::kBFloat16 || plan_fp8(call).scales_columns)) {
    return "it adds a tail only to bfloat16 results, where 64 columns of b share their scales";
  }
  if (gemm.epilogue == Epilogue::kExponentials &&
      (plan_fp8(call).y.codes == nullptr || plan_fp8(call).scales_columns)) {
    return "it casts exponentials only to whole blocks of 1 x 128, where 64 columns of b share their scales";
  }
  if (!is_silu(gemm.glu) && plan_fp8(call).y.codes == nullptr) {
    return "beside FP8 operands it has GELU and gate_scale only where it also casts the results";
  }
  return gemm.gates() && gemm.out.dtype == DType::kFloat32 ? "its gated activations are not float32" : "";
}

}  // namespace warpsmith::scaled
