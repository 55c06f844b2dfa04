#include "gemm/scaled/few_rows.hpp"

#include <gtest/gtest.h>

#include "support.hpp"

namespace warpsmith::scaled {
namespace {

/// Rows of bfloat16 by 8 matrices of [256, depth] with blocks of 32, which is only planned.
Call product(Element element, int mean_rows, int depth = 512) {
  Call call{.transposes_b = true, .stack_pitch = 256};
  call.gemm.groups = {.count = 8, .rows = 8 * mean_rows};
  call.gemm.a = {.rows = 8 * mean_rows, .columns = depth, .dtype = DType::kBFloat16};
  call.gemm.b = {.rows = depth, .columns = 256};
  call.b = {.element = element, .scaling = {.type = ScaleType::kE8M0}, .pitch = 512, .block = {0, 5}};
  return call;
}

TEST(FewRows, TheMeanGroupChoosesTheRoute) {
  std::vector<DeviceInfo> cards = other_cards();
  cards.insert(cards.end(), {card(90), card(90, 1), card(86, 84, 100)});
  for (const DeviceInfo& device : cards) {
    EXPECT_LE(few::kSharedBytes + 1024, device.shared_bytes_per_sm);
    EXPECT_TRUE(has_few_rows(product(Element::kE2M1, 160), device));
    EXPECT_FALSE(has_few_rows(product(Element::kE2M1, 161), device));
    EXPECT_TRUE(has_few_rows(product(Element::kE4M3, 128), device));
    EXPECT_FALSE(has_few_rows(product(Element::kE4M3, 129), device));
  }
}

TEST(FewRows, WhatTheKernelCannotReadIsDecodedFirst) {
  const auto takes_if = [](void (*change)(Call&)) {
    Call call = product(Element::kE2M1, 1);
    change(call);
    return has_few_rows(call, card(90));
  };
  EXPECT_FALSE(takes_if([](Call& call) { call.transposes_b = false; }));
  EXPECT_FALSE(takes_if([](Call& call) { call.gemm.sums_rows = true; }));
  EXPECT_FALSE(takes_if([](Call& call) { call.gemm.a.dtype = DType::kFloat16; }));
  EXPECT_FALSE(takes_if([](Call& call) { call.gemm.b.rows = 496; }));
  EXPECT_FALSE(takes_if([](Call& call) { call.b.pitch = 520; }));
  EXPECT_FALSE(takes_if([](Call& call) { call.b.block = {5, 0}; }));
  EXPECT_FALSE(has_few_rows(product(Element::kE2M1, 0), card(90)));
  EXPECT_FALSE(has_few_rows(product(Element::kE2M1, 1), card(80, 108, 64)));
}

TEST(FewRows, SplitsFitTheirWorkspaceAndKeepTwoStages) {
  for (const unsigned tiles : {1U, 32U, 33U, 64U, 128U, 129U, 1U << 31U}) {
    for (const int stages : {1, 3, 4, 15, 16, 1000}) {
      const int shift = few::split_shift(tiles, stages);
      EXPECT_TRUE(shift == 0 || ((Index{tiles} << shift) <= few::kWantedParts && (stages >> shift) >= 2));
    }
  }
  EXPECT_EQ(few::split_shift(32, 28), 3);
  EXPECT_EQ(few::split_shift(128, 28), 1);
}

}  // namespace
}  // namespace warpsmith::scaled
