#include "loss/cross_entropy.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/checks.hpp"
#include "core/host_values.hpp"
#include "core/registry.hpp"
#include "loss/exponentials.hpp"
#include "quant/fp8_blocks.hpp"
#include "quant/fused_output.hpp"

namespace warpsmith {
namespace {

const Op<CrossEntropyKernels> kCrossEntropy("cross_entropy", {{&kCpuBackend, &kCrossEntropyCpu},
                                                              WS_IF_CUDA({&kCudaBackend, &kCrossEntropyCuda},
                                                                         {&kSm90Backend, &kCrossEntropySm90})});

float* checked_totals(const Arguments& check, const TensorView& totals) {
  return check("totals", totals).dtype(DType::kFloat32).shape({kCrossEntropyTotals}).output().contiguous<float>();
}

LossSetting checked_setting(const Arguments& check, const Labels& labels, Index classes,
                            const CrossEntropyOptions& options) {
  const float smoothing = options.label_smoothing;
  const float softcap = options.softcap.value_or(0);
  check.require(classes > 0, "there are ", classes, " classes, expected at least 1");
  check.require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, ", expected 0 to 1");
  check.require(!options.softcap || (softcap > 0 && std::isfinite(softcap)), "softcap is ", softcap,
                ", expected a finite number above 0, or none");
  check.require_finite("z_loss", options.z_loss);
  return {.target = check("target", labels.target).dtype({DType::kInt64, DType::kInt32}).rank(1, 1).vector(),
          .class_weight = check("weight", labels.class_weight).floating().shape({classes}).vector(),
          .totals = checked_totals(check, labels.totals),
          .rows = labels.target.size(0),
          .classes = classes,
          .ignore_index = options.ignore_index,
          .smoothing = smoothing,
          .smoothing_per_class = smoothing / static_cast<float>(classes),
          .softcap = softcap,
          .inverse_softcap = softcap > 0 ? 1 / softcap : 0,
          .z_loss = options.z_loss,
          .mean = options.reduction == Reduction::kMean,
          .token_scaling = options.token_scaling};
}

// `targets` must be on the host.
void check_targets(const Arguments& check, const Vector& targets, const LossSetting& setting) {
  for (Index row = 0; row < setting.rows; ++row) {
    const Index target = load_integer(targets, row);
    check.require(setting.is_class(target) || target == setting.ignore_index, "target[", row, "] is ", target,
                  ", expected a class from 0 to ", setting.classes - 1, " or ignore_index (", setting.ignore_index,
                  ")");
  }
}

TermVectors checked_terms(const Arguments& check, const LossTerms& terms, std::initializer_list<Index> shape) {
  return {check("loss", terms.loss).dtype(DType::kFloat32).shape(shape).output().vector(),
          check("z_loss", terms.z_loss).dtype(DType::kFloat32).shape(shape).output().vector(),
          check("accuracy", terms.accuracy).dtype(DType::kFloat32).shape(shape).output().vector()};
}

Vector checked_upstream(const Arguments& check, const OptionalTensor& upstream, Index rows) {
  Argument argument = check("upstream", upstream).floating();
  if (upstream && upstream->numel() != 1) argument.shape({rows});
  return argument.vector();
}

// What the forward and backward passes have in common. Without `classes` the logits have them all.
CrossEntropyCall checked_call(const Arguments& check, const TensorView& logits, std::optional<Index> classes,
                              const OptionalTensor& statistics, const Labels& labels,
                              const std::optional<LogitGradient>& gradient, const CrossEntropyOptions& options) {
  CrossEntropyCall call;
  call.logits = check("logits", logits).floating().rank(2, 2).rows();
  const Index rows = call.logits.count;
  check("target", labels.target).shape({rows});
  call.setting = checked_setting(check, labels, classes.value_or(call.logits.width), options);
  if (const Rows saved = check("statistics", statistics).dtype(DType::kFloat32).shape({rows, 2}).output().rows()) {
    call.saved_max = {saved.data, saved.row_stride};
    call.saved_sum = {static_cast<float*>(saved.data) + 1, saved.row_stride};
  }
  if (gradient) {
    call.upstream = checked_upstream(check, gradient->upstream, rows);
    call.grad_logits = check("grad_logits", gradient->grad_logits).like(logits).output().rows();
  }
  if (logits.device().type == DeviceType::kCpu) check_targets(check, call.setting.target, call.setting);
  return call;
}

RowSummary* checked_summaries(Argument summaries, std::initializer_list<Index> shape) {
  return summaries.dtype(DType::kFloat32).shape(shape).contiguous<RowSummary>();
}

CrossEntropyCall checked_band(const Arguments& check, const ClassBand& band,
                              const std::optional<LogitGradient>& gradient, const Labels& labels,
                              const CrossEntropyOptions& options) {
  CrossEntropyCall call = checked_call(check, band.logits, band.classes, {}, labels, gradient, options);
  const Index rows = call.logits.count;
  check.require(call.logits.width > 0, "the band has 0 classes, expected at least 1");
  check.require_between("first_class", band.first_class, 0, band.classes - call.logits.width);
  check.require(std::isnormal(band.logit_scale) && band.logit_scale > 0, "logit_scale is ", band.logit_scale,
                ", expected a finite number above 0");
  call.first_class = band.first_class;
  call.setting.logit_scale = band.logit_scale;
  call.summaries = checked_summaries(check("summaries", band.summaries), {rows, kRowSummaryFloats});
  return call;
}

}  // namespace

void cross_entropy_totals(const Labels& labels, Index classes, const TensorView& workspace,
                          const CrossEntropyOptions& options, const Execution& execution) {
  const Device device = labels.totals.device();
  const Arguments check(kCrossEntropy.name(), device);
  const TotalsCall call{checked_setting(check, labels, classes, options),
                        check("workspace", workspace).workspace(kCrossEntropyWorkspaceBytes)};
  if (checks_values(device)) {
    const HostValues targets(call.setting.target, call.setting.rows, device, execution.stream);
    check_targets(check, targets.vector(), call.setting);
  }
  kCrossEntropy.run(&CrossEntropyKernels::totals, call, device, execution);
}

void cross_entropy_rows(const CrossEntropyRows& tensors, const Labels& labels, const CrossEntropyOptions& options,
                        const Execution& execution) {
  const Device device = tensors.logits.device();
  const Arguments check(kCrossEntropy.name(), device);
  CrossEntropyCall call =
      checked_call(check, tensors.logits, {}, tensors.statistics, labels, tensors.gradient, options);
  const Index rows = call.logits.count;
  call.terms = checked_terms(check, tensors.terms, {rows});
  call.predicted = check("predicted", tensors.predicted).dtype(DType::kInt64).shape({rows}).output().vector();
  kCrossEntropy.run(&CrossEntropyKernels::forward, call, device, execution);
}

namespace {

// What both kinds of exponentials have beside their powers.
template <class Tensors>
ExponentialsCall checked_sums(const Arguments& check, const Tensors& tensors, const Labels& labels,
                              const CrossEntropyOptions& options, Index rows, Index classes) {
  check.require(!options.softcap && options.label_smoothing == 0 && !tensors.terms.accuracy,
                "a soft cap, label smoothing and the accuracy need the logits, not their exponentials");
  ExponentialsCall call;
  const Index runs = ceil_div(classes, Index{kRowDotColumns});
  Argument of_runs = check("runs", tensors.runs).dtype(DType::kFloat32).shape({rows, runs, 2});
  call.runs = {.data = of_runs.contiguous<float>(), .count = rows, .width = 2 * runs, .row_stride = 2 * runs};
  call.picked = check("picked", tensors.picked).dtype(DType::kFloat32).shape({rows}).vector();
  call.row_scale = check("row_scale", tensors.row_scale).dtype(DType::kFloat32).shape({rows}).output().vector();
  check("target", labels.target).shape({rows});
  call.loss.setting = checked_setting(check, labels, classes, options);
  call.loss.terms = checked_terms(check, tensors.terms, {rows});
  call.loss.upstream = checked_upstream(check, tensors.upstream, rows);
  if (tensors.runs.device().type == DeviceType::kCpu)
    check_targets(check, call.loss.setting.target, call.loss.setting);
  return call;
}

}  // namespace

void cross_entropy_exponentials(const CrossEntropyExponentials& tensors, const Labels& labels,
                                const CrossEntropyOptions& options, const Execution& execution) {
  const Device device = tensors.powers.device();
  const Arguments check(kCrossEntropy.name(), device);
  const Rows powers = check("powers", tensors.powers).dtype(DType::kBFloat16).rank(2, 2).output().rows();
  Rows more_powers;
  if (tensors.more_powers) {
    Argument more = check("more_powers", tensors.more_powers).dtype(DType::kBFloat16).rank(2, 2);
    more_powers = more.shape({powers.count, tensors.more_powers->size(1)}).output().rows();
    check.require(powers.width % kRowDotColumns == 0, "powers has ", powers.width,
                  " columns, expected a multiple of ", kRowDotColumns, " before more_powers");
  }
  ExponentialsCall call =
      checked_sums(check, tensors, labels, options, powers.count, powers.width + more_powers.width);
  call.powers = powers;
  call.more_powers = more_powers;
  kCrossEntropy.run(&CrossEntropyKernels::exponentials, call, device, execution);
}

void cross_entropy_cast_exponentials(const CrossEntropyCastExponentials& tensors, const Labels& labels,
                                     const CrossEntropyOptions& options, const Execution& execution) {
  const Device device = quant::device_of(tensors.powers);
  const Arguments check(kCrossEntropy.name(), device);
  const Index rows = tensors.powers.rows;
  const Index classes = tensors.powers.columns;
  const quant::Encoded cast = quant::checked_fused_output(check, "powers", tensors.powers, rows, classes);
  check.require(quant::has_fp8_blocks(cast) && quant::scales_by_amax(cast) && !cast.transposed &&
                    classes % kRowDotColumns == 0,
                "powers has another format or width, expected whole blocks of 1 x 128 in E4M3 with float32 scales");
  ExponentialsCall call = checked_sums(check, tensors, labels, options, rows, classes);
  call.cast = cast;
  kCrossEntropy.run(&CrossEntropyKernels::exponentials, call, device, execution);
}

void cross_entropy_reduce(const LossTerms& rows, const TensorView& totals, const LossTerms& reduced,
                          const TensorView& workspace, const Execution& execution) {
  const Device device = rows.loss.device();
  const Arguments check(kCrossEntropy.name(), device);
  check.require(rows.z_loss.has_value() == reduced.z_loss.has_value() &&
                    rows.accuracy.has_value() == reduced.accuracy.has_value(),
                "rows and reduced must have the same members");
  const ReduceCall call{.rows = checked_terms(check, rows, {rows.loss.numel()}),
                        .reduced = checked_terms(check, reduced, {}),
                        .row_count = rows.loss.numel(),
                        .totals = checked_totals(check, totals),
                        .workspace = check("workspace", workspace).workspace(kCrossEntropyWorkspaceBytes)};
  kCrossEntropy.run(&CrossEntropyKernels::reduce, call, device, execution);
}

void cross_entropy_backward(const TensorView& logits, const TensorView& statistics, const Labels& labels,
                            const LogitGradient& gradient, const CrossEntropyOptions& options,
                            const Execution& execution) {
  const Arguments check(kCrossEntropy.name(), logits.device());
  const CrossEntropyCall call = checked_call(check, logits, {}, statistics, labels, gradient, options);
  kCrossEntropy.run(&CrossEntropyKernels::backward, call, logits.device(), execution);
}

void cross_entropy_summarise(const ClassBand& band, bool moments, const Labels& labels,
                             const CrossEntropyOptions& options, const Execution& execution) {
  const Arguments check(kCrossEntropy.name(), band.logits.device());
  CrossEntropyCall call = checked_band(check, band, {}, labels, options);
  call.moments = moments;
  kCrossEntropy.run(&CrossEntropyKernels::forward, call, band.logits.device(), execution);
}

void cross_entropy_merge(const CrossEntropyMerge& tensors, const Labels& labels, const CrossEntropyOptions& options,
                         const Execution& execution) {
  const Device device = tensors.parts.device();
  const Arguments check(kCrossEntropy.name(), device);
  MergeCall call;
  call.loss.setting = checked_setting(check, labels, tensors.classes, options);
  const Index rows = call.loss.setting.rows;
  const auto by_row = [&](std::string_view name, const OptionalTensor& tensor, DType dtype = DType::kFloat32) {
    return check(name, tensor).dtype(dtype).shape({rows}).output().vector();
  };
  const Argument parts = check("parts", tensors.parts).rank(3, 3);
  call.part_count = tensors.parts.size(0);
  call.parts = checked_summaries(parts, {call.part_count, rows, kRowSummaryFloats});
  call.loss.summaries = checked_summaries(check("merged", tensors.merged), {rows, kRowSummaryFloats});
  check.require(tensors.terms || !tensors.predicted, "predicted came without loss, expected both or neither");
  if (tensors.terms) call.loss.terms = checked_terms(check, *tensors.terms, {rows});
  call.loss.predicted = by_row("predicted", tensors.predicted, DType::kInt64);
  call.entropy = by_row("entropy", tensors.distribution.entropy);
  call.log_sum_squares = by_row("log_sum_squares", tensors.distribution.log_sum_squares);
  call.mean_logit = by_row("mean_logit", tensors.distribution.mean_logit);
  kCrossEntropy.run(&CrossEntropyKernels::merge, call, device, execution);
}

void cross_entropy_band_backward(const ClassBand& band, const BandGradient& gradient, const Labels& labels,
                                 const CrossEntropyOptions& options, const Execution& execution) {
  const Arguments check(kCrossEntropy.name(), band.logits.device());
  CrossEntropyCall call = checked_band(check, band, gradient.of_loss, labels, options);
  call.grad_entropy = check("grad_entropy", gradient.grad_entropy).floating().shape({call.logits.count}).vector();
  kCrossEntropy.run(&CrossEntropyKernels::backward, call, band.logits.device(), execution);
}

}  // namespace warpsmith
