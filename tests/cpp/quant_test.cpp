// Casts with no Python. The Python tests cover their values in depth.

#include "warpsmith/quant.hpp"

#include <vector>

#include "formats/scale_layouts.hpp"
#include "support.hpp"

namespace warpsmith {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr QuantFormat kMxfp4{.element = Element::kE2M1,
                             .block_columns = 32,
                             .rule = ScaleRule::kFloor,
                             .scale_type = ScaleType::kE8M0,
                             .layout = ScaleLayout::kPacked};

TEST(Quant, CastsToBuffersOfTheStatedSizesAndBack) {
  std::vector<float> x{7, 2.5F, -0.75F};
  const QuantSizes sizes = quant_sizes(kMxfp4, 1, 3);
  std::vector<std::uint8_t> data(sizes.data[0] * sizes.data[1], 0xFF);
  std::vector<std::uint8_t> scales(sizes.scales, 0xFF);
  const Quantized y{kMxfp4, 1, 3, TensorView(data.data(), DType::kUInt8, {}, sizes.data),
                    TensorView(scales.data(), DType::kUInt8, {}, {sizes.scales})};
  const TensorView floats(x.data(), DType::kFloat32, {}, {1, 3});

  quantize({.x = floats, .y = y});
  EXPECT_THAT(data, ElementsAre(0x47, 0x0A));
  EXPECT_THAT(scales, ElementsAre(127, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
  dequantize(y, floats);
  EXPECT_THAT(x, ElementsAre(6, 2, -1));

  Quantized short_of_scales = y;
  short_of_scales.scales = TensorView(scales.data(), DType::kUInt8, {}, {1});
  EXPECT_THAT([&] { quantize({.x = floats, .y = short_of_scales}); },
              fails_with("y.scales has 1 elements, expected 16"));
}

TEST(Quant, RefusesShapesThatOverflow) {
  EXPECT_THAT([] { (void)quant_sizes(kMxfp4, Index{1} << 40, Index{1} << 40); }, fails_with("at most 2^52 values"));
  EXPECT_THAT([] { (void)quant_sizes(kMxfp4, -1, 8); }, fails_with("expected sizes of 0 or more"));
}

TEST(ScaleGrid, ScalesAndPaddingTakeEachPlaceOnce) {
  using enum ScaleLayout;
  for (const ScaleLayout layout : {kRow, kColumn, kPacked, kPadded, kSwizzled}) {
    const ScaleGrid grid = ScaleGrid::of(layout, 131, 6, false);
    std::vector<int> uses(grid.size());
    for (Index row = 0; row < 131; ++row) {
      for (Index column = 0; column < 6; ++column) ++uses.at(grid.offset(row, column));
    }
    for (Index index = 0; index < grid.padding(); ++index) ++uses.at(grid.padding_offset(index));
    EXPECT_THAT(uses, Each(1));
  }
}

}  // namespace
}  // namespace warpsmith
