#include "loss/scale_gradient.hpp"

#include "core/checks.hpp"
#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "formats/elements.hpp"
#include "warpsmith/loss.hpp"

namespace warpsmith {
namespace {

void scale_on_cpu(const ScaleCall& call, const Target& /*target*/) {
  with_float_types(call.y.dtype, call.x.dtype, [&]<class T, class Wide>(T, Wide) {
    parallel_for(call.x.count, call.x.width, [&](Index row) {
      const float factor = load_float(call.factor, row);
      if (call.in_place && factor == 1) return;
      const Vector x = call.x.row(row);
      const Vector y = call.y.row(row);
      for (Index j = 0; j < call.x.width; ++j) y.at<T>(j) = from_float<T>(to_float(x.at<Wide>(j)) * factor);
    });
  });
}

constexpr ScaleKernels kScaleCpu{scale_on_cpu};

const Op<ScaleKernels> kScale("scale_gradient",
                              {{&kCpuBackend, &kScaleCpu}, WS_IF_CUDA({&kCudaBackend, &kScaleCuda})});

}  // namespace

void scale_gradient(const TensorView& x, const TensorView& factor, const TensorView& y,
                    const Execution& execution) {
  const Arguments check(kScale.name(), x.device());
  const bool by_row = x.rank() == 2 && factor.rank() == 1 && factor.size(0) == x.size(0);
  check.require(by_row || factor.numel() == 1, "factor has shape ", format_shape(factor.shape()),
                ", expected one value, or one for each row of a matrix");
  ScaleCall call{.x = check("x", x).dtype({y.dtype(), DType::kFloat32}).rows(),
                 .factor = check("factor", factor).floating().vector(),
                 .y = check("y", y).floating().shape(x.shape()).output().rows()};
  call.in_place = call.x.data == call.y.data && call.x.dtype == call.y.dtype && call.x.dense() && call.y.dense();
  kScale.run(&ScaleKernels::scale, call, x.device(), execution);
}

}  // namespace warpsmith
