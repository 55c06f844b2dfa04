#pragma once

// From a block's amax to its scale, for host and device. Each * and / here is one rounding that the formats fix.

#include "formats/fp8.hpp"
#include "warpsmith/quant.hpp"

namespace warpsmith {

struct BlockScale {
  std::uint32_t stored;  ///< A float's bits, or a byte.
  float multiplier;      ///< What the block's values are multiplied by before they are encoded.
};

/// Every rule but NVFP4's.
struct Scaling {
  ScaleRule rule = ScaleRule::kAmax;
  ScaleType type = ScaleType::kFloat32;
  float largest = 1.0F;  ///< Of the element.
  float reciprocal = 1.0F;
  float floor = 0.0F;

  [[nodiscard]] WS_HOST_DEVICE float value(std::uint32_t stored) const {
    const auto byte = static_cast<std::uint8_t>(stored);
    if (type == ScaleType::kFloat32) return float_of(stored);
    return type == ScaleType::kE8M0 ? to_float(Float8E8M0{byte}) : to_float(Float8E4M3{byte});
  }

  /// An amax that is not finite gives a NaN scale and multiplier, except under kMx.
  [[nodiscard]] WS_HOST_DEVICE BlockScale choose(float amax) const {
    constexpr std::uint32_t kRoundUp = (1U << 23U) - 1;
    if (rule == ScaleRule::kMx) {
      const std::uint32_t least = bits_of(amax * reciprocal);
      const std::uint32_t exponent = least <= bits_of(0x1p-127F) ? 0 : (least + kRoundUp) >> 23U;
      return power_of_two(lesser(exponent, 254));
    }
    if (bits_of(amax) >= kFloatInfinityBits) return power_of_two(Float8E8M0::kNan);
    const float raised = fmaxf(amax, floor);
    if (rule == ScaleRule::kAmax) return {bits_of(raised / largest), largest / raised};
    // The difference of two floats' bits has the exponent of their quotient, and a mantissa of 0 just when it does.
    const std::uint32_t above_one = bits_of(largest) - bits_of(1.0F);
    if (rule == ScaleRule::kCeil) return power_of_two((bits_of(raised) - above_one + kRoundUp) >> 23U);
    return lowered(bits_of(amax) >> 23U, above_one >> 23U);
  }

  [[nodiscard]] WS_HOST_DEVICE BlockScale given(std::uint32_t stored) const {
    return {stored, 1.0F / value(stored)};
  }

  /// The scale of a biased exponent less `steps`, or the least scale.
  [[nodiscard]] WS_HOST_DEVICE BlockScale lowered(std::uint32_t exponent, std::uint32_t steps) const {
    return power_of_two(exponent > steps ? exponent - steps : 0);
  }

 private:
  [[nodiscard]] WS_HOST_DEVICE BlockScale power_of_two(std::uint32_t exponent) const {
    const float scale = to_float(Float8E8M0{static_cast<std::uint8_t>(exponent)});
    return {type == ScaleType::kFloat32 ? bits_of(scale) : exponent,
            to_float(Float8E8M0{static_cast<std::uint8_t>(254 - exponent)})};
  }
};

/// NVFP4's rule, under the amax of a tensor or of a row.
class TwoLevelScaling {
 public:
  WS_HOST_DEVICE TwoLevelScaling(float tensor_amax, bool fast_math) : fast_math_(fast_math) {
    global_ = fminf(kRange / tensor_amax, kLargestFloat);
    if (tensor_amax == 0.0F || global_ == 0.0F) global_ = 1.0F;
    inverse_ = 1.0F / global_;
  }

  /// A block's amax times this, rounded to E4M3, is its scale.
  [[nodiscard]] WS_HOST_DEVICE float to_scale() const { return global_ * (1.0F / 6.0F); }

  [[nodiscard]] WS_HOST_DEVICE BlockScale choose(float amax) const {
    return given(from_float<Float8E4M3>(amax * to_scale()).bits);
  }

  [[nodiscard]] WS_HOST_DEVICE BlockScale given(std::uint32_t stored) const {
    constexpr float kLargestBFloat16 = 0x1.FEp127F;
    const float scale = to_float(Float8E4M3{static_cast<std::uint8_t>(stored)});
    if (fast_math_) return {stored, round_to<BFloat16>(fminf(global_ / scale, kLargestBFloat16))};
    return {stored, fminf(1.0F / (scale * inverse_), kLargestFloat)};
  }

  /// What a block's codes are multiplied by to decode them.
  static WS_HOST_DEVICE float factor(float scale, float tensor_amax) {
    return scale * tensor_amax * (1.0F / kRange);
  }

 private:
  static constexpr float kRange = Float8E4M3::kMax * 6.0F;
  static constexpr float kLargestFloat = 0x1.FFFFFEp127F;

  float global_;
  float inverse_;
  bool fast_math_;
};

}  // namespace warpsmith
