#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace {

/// Rows that start on whole cache lines cost TMA the fewest requests.
constexpr Index kAlignment = 128;

/// Where a rehearsal says that all its memory is.
alignas(kAlignment) char nowhere = 0;

}  // namespace

Preparation::Preparation(const Call& call) : gemm(call.gemm), call_(call), used_(kAlignment) {
  used_ += round_up(grouped_workspace_bytes(gemm.out_pointers ? gemm.groups.count : 0), kAlignment);
  gemm.workspace = call.workspace;
}

Preparation::Preparation(const Call& call, const Passes& passes, const Target& target) : Preparation(call) {
  passes_ = &passes;
  target_ = &target;
}

void* Preparation::take(Index bytes) {
  const Index offset = used_;
  used_ += round_up(bytes, kAlignment);
  if (rehearses()) return &nowhere;
  return static_cast<char*>(call_.workspace) + offset -
         (reinterpret_cast<std::uintptr_t>(call_.workspace) % kAlignment);
}

Matrices Preparation::take_matrix(Index rows, Index columns, DType dtype) {
  const Index row_bytes = columns * size_of(dtype);
  const Index pitch = round_up(row_bytes, row_bytes > 4 * kAlignment ? kAlignment : 16);
  void* const data = take(rows * pitch);
  return {rows * columns == 0 ? nullptr : data,
          static_cast<int>(rows),
          static_cast<int>(columns),
          pitch / size_of(dtype),
          1,
          0,
          dtype};
}

void Preparation::regroup(quant::Encoded& codes) {
  const ScaleGrid grid = codes.transposed ? codes.grid : codes.grid.transposed();
  const Regrouping pass{.from = static_cast<const std::uint8_t*>(codes.scales),
                        .to = static_cast<std::uint8_t*>(take(grid.size())),
                        .groups = gemm.groups,
                        .atoms_down = grid.rows.padded / 128,
                        .atoms_along = grid.columns.padded / 4,
                        .atom_rows = 4 << std::max(codes.block.line_shift, codes.block.step_shift)};
  if (!rehearses()) passes_->regroup(pass, *target_);
  codes.scales = pass.to;
}

quant::Encoded Preparation::blocks(quant::Encoded codes, const float*& amax) {
  if (call_.scales_by_group) regroup(codes);
  if (call_.keeps_hadamard()) codes.hadamard = false;
  if (codes.two_level() && call_.fits_bfloat16()) {
    amax = codes.amax;
    codes.scaling.rule = ScaleRule::kAmax;
  }
  return codes;
}

quant::CastBackCall Preparation::decoding(const quant::Encoded& codes, bool as_stored, Matrices& values) {
  const DType dtype = call_.fits_bfloat16() ? DType::kBFloat16 : DType::kFloat32;
  const Matrices lines = codes.transposed && !as_stored ? take_matrix(codes.steps, codes.lines, dtype).transposed()
                                                        : take_matrix(codes.lines, codes.steps, dtype);
  values = codes.transposed ? lines.transposed() : lines;
  return {codes, as_matrix(lines)};
}

Matrices Preparation::widened(const Matrices& floats) {
  const Widening pass{floats, take_matrix(floats.rows, floats.columns, DType::kFloat32)};
  if (!rehearses()) passes_->widen(pass, *target_);
  return pass.to;
}

quant::Encoded Preparation::blocks_of_a() {
  return call_.a ? blocks(*call_.a, gemm.alpha.a.amax) : quant::Encoded{};
}

quant::Encoded Preparation::blocks_of_b() { return blocks(call_.b, gemm.alpha.b.amax); }

quant::CastBackCall Preparation::decoding_of_a() {
  if (call_.a) return decoding(blocks_of_a(), false, gemm.a);
  if (!call_.fits_bfloat16() && gemm.a.dtype != DType::kFloat32) gemm.a = widened(gemm.a);
  return {};
}

void Preparation::decode_a() {
  const quant::CastBackCall a = decoding_of_a();
  if (!rehearses()) passes_->decoding->cast_back(a, *target_);
}

void Preparation::decode_both() {
  const quant::CastBackCall a = decoding_of_a();
  const quant::CastBackCall b = decoding(blocks_of_b(), !gemm.sums_rows, gemm.b);
  if (!gemm.sums_rows) gemm.b = unstacked(gemm.b);
  if (gemm.has_tail() && !call_.fits_bfloat16()) {
    gemm.tail_a = widened(gemm.tail_a);
    gemm.tail_b = gemm.b.column_major() ? widened(gemm.tail_b.transposed()).transposed() : widened(gemm.tail_b);
  }
  if (!rehearses()) passes_->decoding->cast_back_both(a, b, *target_);
}

Matrices Preparation::unstacked(Matrices stack) const {
  stack.group_stride = call_.stack_pitch * stack.row_stride;
  stack.rows = call_.transposes_b ? call_.gemm.b.columns : call_.gemm.b.rows;
  if (call_.transposes_b) stack = stack.transposed();
  if (stack) stack.data = stack.transposed().row(call_.first_column).data;
  stack.columns = call_.gemm.b.columns;
  return stack;
}

void Preparation::hold_results() {
  const Matrices y = gemm.out;
  if (call_.y) gemm.out = take_matrix(y.rows, y.columns, y.dtype);
  if (call_.preactivation) gemm.preactivation = take_matrix(y.rows, Index{2} * y.columns, y.dtype);
  holds_results_ = true;
}

void Preparation::cast(const Matrices& floats, const quant::Encoded& to) const {
  const quant::Source source{
      .rows = floats.rows, .columns = floats.columns, .floats = as_matrix(floats), .input_rows = floats.rows};
  passes_->casting->cast({.source = source, .first = to, .finds_amax = to.two_level()}, *target_);
}

void Preparation::cast_results() const {
  if (!holds_results_) return;
  if (call_.y) cast(gemm.out, *call_.y);
  if (call_.preactivation) cast(gemm.preactivation, *call_.preactivation);
}

void prepare_floats(Preparation& preparation) {
  preparation.decode_both();
  preparation.hold_results();
}

Index multiply_decoded(const Call& call, const Passes& passes, const GemmKernels& kernels, const Target& target) {
  if (call.gemm.has_tail() && !call.fits_bfloat16() && call.gemm.groups.count != 1) {
    fail(ErrorKind::kValue,
         "scaled_mm: a tail came with groups of operands that bfloat16 does not hold, expected none");
  }
  return prepare_and_multiply(call, passes, target, prepare_floats,
                              [&](const GemmCall& gemm) { kernels.multiply(gemm, target); });
}

}  // namespace warpsmith::scaled
