#include "optimizer/adamw.hpp"

#include <algorithm>
#include <vector>

#include "core/checks.hpp"
#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "quant/cast.hpp"
#include "quant/fp8_blocks.hpp"
#include "quant/fused_output.hpp"
#include "warpsmith/optimizer.hpp"

namespace warpsmith {
namespace {

void update_tensor(const AdamWSettings& settings, const AdamWOperands& tensor) {
  constexpr Index kChunk = 4096;
  tensor.with_types([&]<class T, class Moment>(T, Moment) {
    const AdamWPass<T, Moment, kChunk> pass{settings, tensor};
    parallel_for(pass.count(), kChunk, pass);
  });
}

void update_on_cpu(const AdamWCall& call, const Target& target) {
  for (const AdamWOperands& tensor : call.tensors) update_tensor(call.settings, tensor);
  for (const AdamWCastOperands& tensor : call.cast_tensors) {
    update_tensor(call.settings, tensor);
    const Rows& x = tensor.parameter;
    if (tensor.copy != nullptr) {
      const auto* const floats = static_cast<const float*>(x.data);
      std::transform(floats, floats + tensor.size(), tensor.copy, from_float<BFloat16>);
    }
    if (tensor.rowwise.data == nullptr) continue;
    const quant::Source source{.rows = x.count,
                               .columns = x.width,
                               .floats = {x.data, x.count, x.width, x.width, 1, x.dtype},
                               .input_rows = x.count};
    quant::kCastCpu.cast({.source = source, .first = tensor.rowwise, .second = tensor.columnwise, .outputs = 2},
                         target);
  }
}

constexpr AdamWKernels kAdamWCpu{update_on_cpu};

const Op<AdamWKernels> kAdamW("adamw", {{&kCpuBackend, &kAdamWCpu}, WS_IF_CUDA({&kCudaBackend, &kAdamWCuda})});

const float* checked_scalar(const Arguments& check, std::string_view name, const TensorView& tensor) {
  if (tensor.numel() != 1) {
    check(name, tensor)
        .reject(ErrorKind::kValue, "has shape ", format_shape(tensor.shape()), ", expected one value");
  }
  return check(name, tensor).dtype(DType::kFloat32).contiguous<const float>();
}

AdamWSettings checked_settings(const Arguments& check, const AdamWOptions& options) {
  const auto average = [&](std::string_view name, double beta) {
    check.require(beta >= 0 && beta < 1, name, " is ", beta, ", expected 0 or more, and less than 1");
    return Average{static_cast<float>(beta), static_cast<float>(1 - beta), static_cast<float>(std::log(beta))};
  };
  const auto not_negative = [&](std::string_view name, double value) {
    check.require_not_negative(name, static_cast<float>(value));
    return static_cast<float>(value);
  };
  const auto scalar = [&](std::string_view name, const OptionalTensor& tensor) {
    return tensor ? checked_scalar(check, name, *tensor) : nullptr;
  };
  const auto lr = static_cast<float>(options.lr);
  check.require_finite("lr", lr);
  return {.first = average("beta1", options.beta1),
          .second = average("beta2", options.beta2),
          .lr = lr,
          .eps = not_negative("eps", options.eps),
          .weight_decay = not_negative("weight_decay", options.weight_decay),
          .device_lr = scalar("device_lr", options.device_lr),
          .grad_scale = scalar("grad_scale", options.grad_scale),
          .found_inf = scalar("found_inf", options.found_inf)};
}

AdamWOperands checked_operands(const Arguments& check, const AdamWTensors& tensors) {
  const TensorView& parameter = tensors.parameter;
  const DType wide = parameter.dtype() == DType::kFloat16 ? DType::kBFloat16 : parameter.dtype();
  return {.parameter = check("parameter", parameter).floating().output().rows(),
          .gradient = check("gradient", tensors.gradient).like(parameter).rows(),
          .exp_avg = check("exp_avg", tensors.exp_avg)
                         .dtype(tensors.exp_avg.dtype() == wide ? wide : parameter.dtype())
                         .shape(parameter.shape())
                         .output()
                         .rows(),
          .exp_avg_sq = check("exp_avg_sq", tensors.exp_avg_sq).like(tensors.exp_avg).output().rows(),
          .step = checked_scalar(check, "step", tensors.step),
          .key = tensors.key};
}

// The part of a cast that a parameter fills.
quant::Encoded checked_cast(const Arguments& check, std::string_view name, const Quantized& whole, bool transposed,
                            const Rows& parameter, Index first_row) {
  using quant::kWidestBlock;
  quant::Encoded e = quant::checked_fused_output(check, name, whole, whole.rows, parameter.width);
  check.require(quant::has_fp8_blocks(e, quant::kWidestShift) && quant::scales_by_amax(e) && e.regular &&
                    whole.format.layout == ScaleLayout::kRow && e.transposed == transposed,
                name, " has a format that is not fused here, expected aligned E4M3 in blocks of 128 x 128 with ",
                transposed ? "transposed" : "plain", " data, and float32 scales in the row layout");
  check.require(first_row >= 0 && first_row % kWidestBlock == 0 && first_row <= whole.rows - parameter.count,
                "first_row is ", first_row, ", expected a multiple of 128 from 0 to ",
                whole.rows - parameter.count);
  e.data += transposed ? first_row : first_row * e.pitch;
  e.scales =
      static_cast<float*>(e.scales) + (transposed ? e.scale_offset(0, first_row) : e.scale_offset(first_row, 0));
  (transposed ? e.steps : e.lines) = parameter.count;
  e.line_bytes = e.steps;
  return e;
}

AdamWCastOperands with_casts(const Arguments& check, const AdamWTensors& tensors) {
  AdamWCastOperands x{checked_operands(check, tensors)};
  const auto& [copy, rowwise, columnwise, first_row] = tensors.casts;
  check.require(
      x.dense() && x.parameter.count % quant::kWidestBlock == 0 && x.parameter.width % quant::kWidestBlock == 0,
      "casts came with a parameter of shape ", format_shape(tensors.parameter.shape()),
      ", expected multiples of 128 rows and columns, and contiguous tensors");
  if (copy) check("parameter", tensors.parameter).dtype(DType::kFloat32);
  x.copy =
      check("copy", copy).dtype(DType::kBFloat16).shape(tensors.parameter.shape()).output().contiguous<BFloat16>();
  check.require(rowwise.has_value() == columnwise.has_value(), "one cast came, expected rowwise and columnwise");
  if (!rowwise || !columnwise) return x;
  x.rowwise = checked_cast(check, "rowwise", *rowwise, false, x.parameter, first_row);
  x.columnwise = checked_cast(check, "columnwise", *columnwise, true, x.parameter, first_row);
  check.require(
      x.rowwise.scaling.rule == x.columnwise.scaling.rule && x.rowwise.scaling.floor == x.columnwise.scaling.floor,
      "the casts differ in their rule or amax_floor, expected the same");
  return x;
}

}  // namespace

void adamw(std::span<const AdamWTensors> tensors, const AdamWOptions& options, const Execution& execution) {
  if (tensors.empty()) return;
  const Device device = tensors.front().parameter.device();
  const Arguments check(kAdamW.name(), device);
  std::vector<AdamWOperands> operands;
  std::vector<AdamWCastOperands> cast_operands;
  operands.reserve(tensors.size());
  for (const AdamWTensors& each : tensors) {
    if (each.casts.copy || each.casts.rowwise || each.casts.columnwise) {
      cast_operands.push_back(with_casts(check, each));
    } else {
      operands.push_back(checked_operands(check, each));
    }
  }
  check.require(cast_operands.empty() || !options.found_inf, "casts came with found_inf, expected one of them");
  kAdamW.run(&AdamWKernels::update, AdamWCall{checked_settings(check, options), operands, cast_operands}, device,
             execution);
}

}  // namespace warpsmith
