// The rules that a QuantFormat must keep, and the buffers that follow from it.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "formats/matrix.hpp"
#include "quant/encoded.hpp"

namespace warpsmith {
namespace quant {
namespace {

constexpr auto kElements = std::to_array<std::string_view>({"e4m3", "e5m2", "e2m1", "e5m6"});
constexpr auto kRules = std::to_array<std::string_view>({"amax", "ceil", "mx", "floor", "nvfp4", "lossless"});
constexpr auto kScaleTypes = std::to_array<std::string_view>({"float32", "e8m0", "e4m3"});
constexpr auto kLayouts = std::to_array<std::string_view>({"row", "column", "packed", "padded", "swizzled"});

const Arguments kCheck("format", {});

// Throws unless `value` is one of `allowed`, or with none given, any that has a name.
template <class Enum>
void require_one_of(std::string_view member, std::span<const std::string_view> names, Enum value,
                    std::initializer_list<Enum> allowed = {}, std::string_view for_what = {}) {
  const auto index = static_cast<std::size_t>(value);
  kCheck.require(index < names.size(), member, " is ", index, ", expected 0 to ", names.size() - 1);
  if (allowed.size() == 0 || std::ranges::find(allowed, value) != allowed.end()) return;
  std::string expected;
  for (const Enum option : allowed) {
    expected += concat(expected.empty() ? "" : " or ", names[static_cast<std::size_t>(option)]);
  }
  kCheck.require(false, member, " is ", names[index], ", expected ", expected, " for ", for_what);
}

int shift_of(int side) {
  return side == QuantFormat::kWhole ? kWholeShift : std::countr_zero(static_cast<unsigned>(side));
}

BlockShape stored_block(const QuantFormat& f) {
  const int rows = shift_of(f.block_rows);
  const int columns = shift_of(f.block_columns);
  return f.transposed_data ? BlockShape{columns, rows} : BlockShape{rows, columns};
}

float largest_of(Element element) {
  return with_codec(element, [](auto codec) { return codec.kMax; });
}

void require_block(const QuantFormat& f, bool holds, std::string_view expected) {
  const auto side = [](int size) { return size == QuantFormat::kWhole ? "whole" : std::to_string(size); };
  if (!holds)
    kCheck.require(false, "block is ", side(f.block_rows), " x ", side(f.block_columns), ", expected ", expected);
}

void check_block(const QuantFormat& f) {
  constexpr auto kSides = std::to_array({QuantFormat::kWhole, 1, 16, 32, 64, 128});
  const auto known = [&](int side) { return std::ranges::find(kSides, side) != kSides.end(); };
  require_block(f, known(f.block_rows) && known(f.block_columns), "sides of 1, 16, 32, 64, 128 or whole");
  const auto [lines, steps] = stored_block(f);
  require_block(f, lines + steps > 0, "more than one element");
  const bool whole = lines == kWholeShift || steps == kWholeShift;
  require_block(f, !whole || lines == 0, "1 x whole, or whole x 1 with transposed_data");
  require_block(f, !f.square || (!whole && std::min(lines, steps) == 0), "1 x G or G x 1 with square");
  require_block(f, f.rule != ScaleRule::kNvfp4 || (lines == 0 && steps == kRunShift),
                "1 x 16, or 16 x 1 with transposed_data, for the nvfp4 rule");
  require_block(f, f.rule != ScaleRule::kLossless || (steps > 0 && !f.square),
                "16 or more along the data's rows, and no square, for the lossless rule");
  require_block(f, !f.hadamard || f.block_columns == 1, "16 x 1 with hadamard, which transforms columns");
}

void check_rule(const QuantFormat& f) {
  using enum Element;
  const auto elements = [&](std::initializer_list<Element> allowed, std::string_view rule) {
    require_one_of("element", kElements, f.element, allowed, rule);
  };
  const auto scale_types = [&](std::initializer_list<ScaleType> allowed, std::string_view for_what) {
    require_one_of("scale_type", kScaleTypes, f.scale_type, allowed, for_what);
  };
  if (f.rule == ScaleRule::kMx) elements({kE4M3, kE5M2}, "the mx rule");
  if (f.rule == ScaleRule::kFloor) elements({kE4M3, kE5M2, kE2M1}, "the floor rule");
  if (f.rule == ScaleRule::kLossless) elements({kE4M3}, "the lossless rule");
  if (f.rule == ScaleRule::kNvfp4) {
    elements({kE2M1}, "the nvfp4 rule");
    scale_types({ScaleType::kE4M3}, "the nvfp4 rule");
  } else if (f.rule == ScaleRule::kAmax) {
    scale_types({ScaleType::kFloat32}, "the amax rule, whose scales are not powers of two");
  } else {
    scale_types({ScaleType::kFloat32, ScaleType::kE8M0}, "powers of two");
  }
  if (f.layout == ScaleLayout::kPacked) scale_types({ScaleType::kE8M0}, "the packed layout");
  if (f.layout == ScaleLayout::kPadded || f.layout == ScaleLayout::kSwizzled) {
    scale_types({ScaleType::kE8M0, ScaleType::kE4M3}, "the padded and swizzled layouts");
  }
}

void check_variants(const QuantFormat& f) {
  kCheck.require(f.rule == ScaleRule::kNvfp4 || !(f.amax_per_row || f.fast_math || f.stochastic || f.hadamard),
                 "rule is ", kRules[static_cast<std::size_t>(f.rule)],
                 ", expected nvfp4 with amax_per_row, fast_math, stochastic or hadamard");
  kCheck.require(int{f.square} + int{f.amax_per_row} + int{f.hadamard} <= 1,
                 "two of square, amax_per_row and hadamard are set, expected at most one");
  if (f.amax_floor == 0.0F) return;
  kCheck.require(f.rule == ScaleRule::kAmax || f.rule == ScaleRule::kCeil, "amax_floor is ", f.amax_floor,
                 ", expected none, since only the amax and ceil rules have one");
  const float least = largest_of(f.element) * std::numeric_limits<float>::min();
  kCheck.require(f.amax_floor >= least && std::isfinite(f.amax_floor), "amax_floor is ", f.amax_floor,
                 ", expected a finite number of at least ", least);
}

// Everything but the buffers.
Encoded described(const QuantFormat& f, Index rows, Index columns) {
  check_format(f);
  constexpr Index kMostValues = Index{1} << 52;  // Padded 512 times over, the scales still count in an Index.
  kCheck.require(rows >= 0 && columns >= 0 && std::max<Index>(rows, 1) <= kMostValues / std::max<Index>(columns, 1),
                 "the shape is [", rows, ", ", columns, "], expected sizes of 0 or more, and at most 2^52 values");
  const float largest = largest_of(f.element);
  const float usual_floor = f.element == Element::kE2M1 ? largest * std::numeric_limits<float>::min() : 1e-4F;
  Encoded e{
      .element = f.element,
      .scaling = {f.rule, f.scale_type, largest, 1.0F / largest, f.amax_floor == 0 ? usual_floor : f.amax_floor},
      .lines = f.transposed_data ? columns : rows,
      .steps = f.transposed_data ? rows : columns,
      .transposed = f.transposed_data,
      .block = stored_block(f),
      .amax_per_line = f.amax_per_row,
      .fast_math = f.fast_math && !f.square,
      .stochastic = f.stochastic,
      .columnwise_stream = f.transposed_data,
      .hadamard = f.hadamard,
      .hadamard_weights = HadamardWeights::with_signs(f.hadamard_signs)};
  e.line_bytes =
      with_codec(f.element, [&](auto codec) { return round_up(e.steps, codec.kUnit) * codec.kBits / 8; });
  const int longer = std::max(e.block.line_shift, e.block.step_shift);
  e.shared = f.square ? BlockShape{longer, longer} : e.block;
  const Index down = ceil_div(e.lines, Index{1} << e.block.line_shift);
  const Index along = ceil_div(e.steps, Index{1} << e.block.step_shift);
  e.grid = f.transposed_data == f.transposed_scales
               ? ScaleGrid::of(f.layout, down, along, e.block.step_shift == 0)
               : ScaleGrid::of(f.layout, along, down, e.block.line_shift == 0).transposed();
  return e;
}

// A contiguous buffer of any shape.
void* checked_buffer(Argument argument, const OptionalTensor& tensor, DType dtype, Index count) {
  if (!tensor) return nullptr;
  argument.dtype(dtype);
  if (tensor->numel() != count) {
    argument.reject(ErrorKind::kValue, "has ", tensor->numel(), " elements, expected ", count, " for its format");
  }
  return argument.contiguous<void>();
}

}  // namespace

Encoded checked_encoded(const Arguments& check, std::string_view name, const Quantized& tensor, bool is_output) {
  Encoded e = described(tensor.format, tensor.rows, tensor.columns);
  check.require(!e.hadamard || e.steps % kRun == 0, name, " has ", e.steps,
                " rows, expected a multiple of 16, since the Hadamard transform mixes 16 rows at a time");
  check.require(e.two_level() == tensor.amax.has_value(), name, e.two_level() ? " has no amax" : " has an amax",
                ", expected one with the nvfp4 rule and none otherwise");
  const std::string data_name = std::string(name) + ".data";
  Argument data_argument = check(data_name, tensor.data).dtype(DType::kUInt8).shape({e.lines, e.line_bytes});
  const Matrix data = as_matrix(is_output ? data_argument.output() : data_argument);
  check.require(data.column_stride == 1 || data.size() == 0, data_name, " has stride ", data.column_stride,
                " on its last axis, expected 1");
  e.data = static_cast<std::uint8_t*>(data.data);
  e.pitch = data.row_stride;
  const int widest_access = e.element == Element::kE4M3 || e.element == Element::kE5M2 ? 16 : 8;
  e.regular = e.steps % kRun == 0 && data.splits_into(widest_access);
  e.scales = checked_buffer(check(std::string(name) + ".scales", tensor.scales), tensor.scales, e.scale_dtype(),
                            e.grid.size());
  e.amax = static_cast<float*>(checked_buffer(check(std::string(name) + ".amax", tensor.amax), tensor.amax,
                                              DType::kFloat32, e.amax_count()));
  return e;
}

Encoded checked_input(const Arguments& check, std::string_view name, const Quantized& tensor) {
  check.require(tensor.data && tensor.scales, name, " lacks its data or its scales, expected both");
  return checked_encoded(check, name, tensor, false);
}

Device device_of(const Quantized& tensor) { return tensor.data ? tensor.data->device() : Device{}; }

}  // namespace quant

void check_format(const QuantFormat& format) {
  quant::require_one_of("element", quant::kElements, format.element);
  quant::require_one_of("rule", quant::kRules, format.rule);
  quant::require_one_of("scale_type", quant::kScaleTypes, format.scale_type);
  quant::require_one_of("layout", quant::kLayouts, format.layout);
  quant::check_rule(format);
  quant::check_variants(format);
  quant::check_block(format);
}

QuantSizes quant_sizes(const QuantFormat& format, Index rows, Index columns) {
  const quant::Encoded e = quant::described(format, rows, columns);
  return {{e.lines, e.line_bytes}, e.grid.size(), e.two_level() ? e.amax_count() : 0};
}

}  // namespace warpsmith
