#pragma once

#include <array>
#include <bit>
#include <charconv>

#include "core/base.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {

/// A format crosses as its members in order, each an unsigned number with a space after it. The floor is its bits.
template <>
struct Wire<QuantFormat> {
  using Type = tvm::ffi::String;

  static QuantFormat convert(const Type& text) {
    const char* next = text.data();
    const char* const end = next + text.size();
    const auto read = [&]<class T>(T& member) {
      std::uint32_t number = 0;
      const auto [stop, error] = std::from_chars(next, end, number);
      if (error != std::errc{} || stop == end) fail(ErrorKind::kValue, "'", text.data(), "' is not a format's key");
      next = stop + 1;
      if constexpr (std::is_same_v<T, float>) {
        member = std::bit_cast<float>(number);
      } else {
        member = static_cast<T>(number);
      }
    };
    QuantFormat f;
    [&](auto&... members) { (read(members), ...); }(f.element, f.block_rows, f.block_columns, f.rule, f.scale_type,
                                                    f.layout, f.transposed_data, f.transposed_scales, f.square,
                                                    f.amax_floor, f.amax_per_row, f.fast_math, f.stochastic,
                                                    f.hadamard, f.hadamard_signs);
    return f;
  }
};

using OptionalFormat = std::optional<QuantFormat>;

}  // namespace warpsmith::ffi
