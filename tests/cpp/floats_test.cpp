#include "formats/floats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace warpsmith {
namespace {

template <class T>
struct Format : testing::Test {
  static constexpr int kFraction = std::is_same_v<T, Float16> ? 10 : 7;
  static constexpr int kBias = std::is_same_v<T, Float16> ? 15 : 127;
  static constexpr int kInfinity = ((2 * kBias) + 1) << kFraction;

  // From the format's definition. At kInfinity it is where the next value would have been.
  static double magnitude(int code) {
    const int exponent = code >> kFraction;
    const int fraction = code % (1 << kFraction);
    return exponent == 0 ? std::ldexp(fraction, 1 - kBias - kFraction)
                         : std::ldexp(fraction + (1 << kFraction), exponent - kBias - kFraction);
  }
  static float decode(int code) { return to_float(T{static_cast<std::uint16_t>(code)}); }
  static int encode(float value) { return from_float<T>(value).bits; }
};

using Formats = testing::Types<BFloat16, Float16>;
TYPED_TEST_SUITE(Format, Formats);

TYPED_TEST(Format, EveryFiniteCodeDecodesAndComesBack) {
  for (int code = 0; code < this->kInfinity; ++code) {
    ASSERT_EQ(this->decode(code), this->magnitude(code));
    ASSERT_EQ(this->decode(code | 0x8000), -this->magnitude(code));
    ASSERT_EQ(this->encode(this->decode(code)), code);
    ASSERT_EQ(this->encode(this->decode(code | 0x8000)), code | 0x8000);
  }
}

TYPED_TEST(Format, RoundsToNearestWithTiesToEven) {
  for (int code = 0; code < this->kInfinity; ++code) {
    const auto tie = static_cast<float>((this->magnitude(code) + this->magnitude(code + 1)) / 2);
    ASSERT_EQ(this->encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(this->encode(tie), code + (code % 2));
    ASSERT_EQ(this->encode(std::nextafter(tie, INFINITY)), code + 1);
  }
}

TYPED_TEST(Format, KeepsInfinityAndNan) {
  EXPECT_EQ(round_to<TypeParam>(-INFINITY), -INFINITY);
  EXPECT_EQ(round_to<TypeParam>(std::numeric_limits<float>::max()), INFINITY);
  EXPECT_TRUE(std::isnan(round_to<TypeParam>(std::bit_cast<float>(0x7F800001U))));
}

}  // namespace
}  // namespace warpsmith
