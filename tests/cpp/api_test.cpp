// The public API with no Python. The Python tests cover the ops' values in depth.

#include <cmath>
#include <vector>

#include "support.hpp"
#include "warpsmith/warpsmith.hpp"

namespace warpsmith {
namespace {

using testing::FloatNear;
using testing::Pointwise;
using Values = std::vector<float>;
using Sizes = std::initializer_list<std::int64_t>;

TensorView view(Values& values, Sizes shape, Sizes strides = {}) {
  return {values.data(), DType::kFloat32, {}, shape, strides};
}

TEST(Api, RmsNormForwardAndBackward) {
  Values x{1, 7};
  Values weight{2, 3};
  Values y(2);
  rms_norm_forward({.x = view(x, {1, 2}), .weight = view(weight, {2}), .y = view(y, {1, 2})}, {.eps = 0});
  EXPECT_THAT(y, Pointwise(FloatNear(1e-6F), Values{0.4F, 4.2F}));

  Values grad_y{1, 0};
  Values grad_x(2);
  Values grad_weight(2);
  RmsNormBackward tensors{.grad_y = view(grad_y, {1, 2}),
                          .input = view(x, {1, 2}),
                          .weight = view(weight, {2}),
                          .grad_x = view(grad_x, {1, 2}),
                          .grad_weight = view(grad_weight, {2})};
  EXPECT_THAT([&] { rms_norm_backward(tensors); },
              fails_with("rms_norm: workspace has 0 bytes, expected at least 4"));
  std::vector<std::uint8_t> workspace(rms_norm_workspace_bytes(tensors));
  tensors.workspace = TensorView(workspace.data(), DType::kUInt8, {}, {std::ssize(workspace)});
  rms_norm_backward(tensors, {.eps = 0});
  EXPECT_THAT(grad_x, Pointwise(FloatNear(1e-6F), Values{0.392F, -0.056F}));
  EXPECT_THAT(grad_weight, Pointwise(FloatNear(1e-6F), Values{0.2F, 0}));
}

TEST(Api, NegativeStrides) {
  Values x{1, 7};
  Values y(2);
  rms_norm_forward({.x = {&x[1], DType::kFloat32, {}, {2}, {-1}}, .y = view(y, {2})}, {.eps = 0});
  EXPECT_THAT(y, Pointwise(FloatNear(1e-6F), Values{1.4F, 0.2F}));
}

TEST(Api, RopeInPlace) {
  Values q{1, 2, 5};
  Values k{3, 4, 6};
  Values cos{0, 9};
  Values sin{1, 9};
  const TensorView q_view = view(q, {1, 1, 1, 3});
  const TensorView k_view = view(k, {1, 1, 1, 3});
  rope({q_view, k_view, view(cos, {1, 2}), view(sin, {1, 2}), q_view, k_view});
  EXPECT_EQ(q, (Values{-2, 1, 5}));
  EXPECT_EQ(k, (Values{-4, 3, 6}));
}

TEST(Api, RefusesTensorsThatAKernelCouldNotUseSafely) {
  Values memory(64);
  const TensorView good = view(memory, {2, 2});
  const auto with_output = [&](const TensorView& y) { return [=] { swiglu_forward({good, good, y}); }; };
  EXPECT_THAT(with_output(view(memory, {2, 2}, {0, 1})), fails_with("swiglu: y overlaps itself"));
  EXPECT_THAT(with_output(view(memory, {2, 2}, {1, 2})), fails_with("y has stride 2 on its last axis, expected 1"));
  EXPECT_THAT(with_output({nullptr, DType::kFloat32, {}, {2, 2}}), fails_with("y has no data"));
  EXPECT_THAT(with_output({reinterpret_cast<char*>(memory.data()) + 1, DType::kFloat32, {}, {2, 2}}),
              fails_with("expected an address aligned for float32"));
  EXPECT_THAT(with_output({memory.data(), DType::kFloat32, {DeviceType::kCuda, 1}, {2, 2}}),
              fails_with("y is on cuda:1, expected cpu"));

  const TensorView scattered = view(memory, {2, 2, 2, 2}, {23, 7, 3, 1});
  EXPECT_THAT([&] { swiglu_forward({scattered, scattered, scattered}); }, fails_with("gate has three or more"));
  EXPECT_THAT([&] { return view(memory, {-1}); }, fails_with("size -1"));
}

TEST(Api, AGpuThatIsNotThereIsAnError) {
  Values memory(1);
  const TensorView x(memory.data(), DType::kFloat32, {DeviceType::kCuda, 999}, {1});
  EXPECT_THAT([&] { swiglu_forward({x, x, x}); }, fails_with("cuda:999"));
}

}  // namespace
}  // namespace warpsmith
