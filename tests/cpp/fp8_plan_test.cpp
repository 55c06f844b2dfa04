#include "gemm/scaled/fp8_plan.hpp"

#include <gmock/gmock.h>

#include <array>

namespace warpsmith::scaled {
namespace {

using testing::HasSubstr;

/// The experts' first product in the FP8 recipe, which is only planned, so its addresses are never followed.
class Fp8PlanTest : public testing::Test {
 protected:
  static constexpr int kRows = 512;
  static constexpr int kDepth = 256;

  void set_up(int width, int stack_pitch, const QuantFormat& weights = {.block_rows = 128}) {
    call.a = encoded({}, kRows, kDepth);
    call.b = encoded(weights, Index{2} * stack_pitch, kDepth);
    call.y = encoded({}, kRows, width);
    call.transposes_b = true;
    call.stack_pitch = stack_pitch;
    call.gemm.groups = {.count = 2, .rows = kRows};
    call.gemm.epilogue = Epilogue::kGlu;
    call.gemm.out = {.rows = kRows, .columns = width, .dtype = DType::kBFloat16};
  }

  quant::Encoded encoded(const QuantFormat& format, Index rows, Index columns) {
    const QuantSizes sizes = quant_sizes(format, rows, columns);
    const TensorView data(memory_.data(), DType::kUInt8, {}, sizes.data);
    const TensorView scales(memory_.data(), DType::kFloat32, {}, {sizes.scales});
    return quant::checked_input({"test", {}}, "x", {format, rows, columns, data, scales});
  }

  Call call;

 private:
  alignas(16) std::array<char, 16> memory_{};
};

TEST_F(Fp8PlanTest, TheUsualLayerSharesScalesAndFusesItsCast) {
  set_up(128, 256);
  const Fp8Plan plan = plan_fp8(call);
  EXPECT_EQ(fp8_objection(call), "");
  EXPECT_FALSE(plan.scales_columns);
  EXPECT_NE(plan.y.codes, nullptr);
  EXPECT_EQ(plan.b.offset(130, 1, 1), (3 * 2) + 1);
}

TEST_F(Fp8PlanTest, APanelThatMaySpanTwoBlocksNeedsAScaleForEachColumn) {
  set_up(96, 256);
  EXPECT_TRUE(plan_fp8(call).scales_columns);
  set_up(128, 288);
  EXPECT_TRUE(plan_fp8(call).scales_columns);
  set_up(128, 256, {.block_rows = 32});
  EXPECT_TRUE(plan_fp8(call).scales_columns);
}

TEST_F(Fp8PlanTest, CastsAreFusedAllOrNone) {
  set_up(128, 256);
  call.preactivation = encoded({.block_columns = 32}, kRows, 256);
  EXPECT_EQ(plan_fp8(call).y.codes, nullptr);
}

TEST_F(Fp8PlanTest, ShortBlocksAndBlocksAcrossMatricesAreDeclined) {
  set_up(128, 256, {.block_columns = 64});
  EXPECT_THAT(fp8_objection(call), HasSubstr("blocks of 128"));
  set_up(128, 288);
  call.transposes_b = false;
  EXPECT_THAT(fp8_objection(call), HasSubstr("span its matrices"));
}

}  // namespace
}  // namespace warpsmith::scaled
