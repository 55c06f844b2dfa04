#include "optimizer/adamw.hpp"

#include "core/checks.hpp"
#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "formats/elements.hpp"
#include "warpsmith/optimizer.hpp"

namespace warpsmith {
namespace {

void update_on_cpu(const AdamWCall& call, const Target& /*target*/) {
  const AdamWStep step(call);
  with_float_type(call.parameter.dtype, [&]<class T>(T) {
    parallel_for(call.parameter.count, call.parameter.width, [&](Index row) {
      const Vector gradients = call.gradient.row(row);
      const Vector parameters = call.parameter.row(row);
      const Vector means = call.exp_avg.row(row);
      const Vector squares = call.exp_avg_sq.row(row);
      for (Index j = 0; j < call.parameter.width; ++j) {
        float parameter = to_float(parameters.at<T>(j));
        float mean = to_float(means.at<T>(j));
        float square = to_float(squares.at<T>(j));
        step.apply(parameter, to_float(gradients.at<T>(j)), mean, square);
        parameters.at<T>(j) = from_float<T>(parameter);
        means.at<T>(j) = from_float<T>(mean);
        squares.at<T>(j) = from_float<T>(square);
      }
    });
  });
}

constexpr AdamWKernels kAdamWCpu{update_on_cpu};

const Op<AdamWKernels> kAdamW("adamw", {{&kCpuBackend, &kAdamWCpu}, WS_IF_CUDA({&kCudaBackend, &kAdamWCuda})});

}  // namespace

void adamw(const AdamWTensors& tensors, const AdamWOptions& options, const Execution& execution) {
  const TensorView& parameter = tensors.parameter;
  const Arguments check(kAdamW.name(), parameter.device());
  const auto updated = [&](std::string_view name, const TensorView& tensor) {
    return check(name, tensor).floating().like(parameter).output().rows();
  };
  const auto average = [&](std::string_view name, double beta) {
    check.require(beta >= 0 && beta < 1, name, " is ", beta, ", expected 0 or more, and less than 1");
    return Average{static_cast<float>(beta), static_cast<float>(1 - beta), static_cast<float>(std::log(beta))};
  };
  const auto not_negative = [&](std::string_view name, double value) {
    check.require_not_negative(name, static_cast<float>(value));
    return static_cast<float>(value);
  };
  const auto lr = static_cast<float>(options.lr);
  check.require_finite("lr", lr);
  check.require(tensors.step.numel() == 1, "step has shape ", format_shape(tensors.step.shape()),
                ", expected one value");
  const AdamWCall call{.parameter = updated("parameter", parameter),
                       .gradient = check("gradient", tensors.gradient).like(parameter).rows(),
                       .exp_avg = updated("exp_avg", tensors.exp_avg),
                       .exp_avg_sq = updated("exp_avg_sq", tensors.exp_avg_sq),
                       .step = check("step", tensors.step).dtype(DType::kFloat32).contiguous<const float>(),
                       .first = average("beta1", options.beta1),
                       .second = average("beta2", options.beta2),
                       .lr = lr,
                       .eps = not_negative("eps", options.eps),
                       .decay = not_negative("weight_decay", options.weight_decay) * lr};
  kAdamW.run(&AdamWKernels::update, call, parameter.device(), execution);
}

}  // namespace warpsmith
