#include "ffi/records.hpp"

namespace warpsmith::ffi {
namespace {

struct Criterion {
  Labels labels;
  CrossEntropyOptions options;
  std::string_view backend;

  [[nodiscard]] Execution execution() const { return execution_on(labels.totals, backend); }
};

Index workspace_bytes() { return kCrossEntropyWorkspaceBytes; }

}  // namespace

template <>
Reduction Reader::next() {
  using enum Reduction;
  return to_choice<Reduction>("cross_entropy: reduction", next<std::string_view>(),
                              {{"mean", kMean}, {"sum", kSum}, {"none", kNone}});
}

WS_RECORD(Labels, target, class_weight, totals)
WS_RECORD(CrossEntropyOptions, ignore_index, reduction, label_smoothing, softcap, z_loss, token_scaling)
WS_RECORD(Criterion, labels, options, backend)
WS_RECORD(ClassBand, logits, first_class, classes, logit_scale, summaries)
WS_RECORD(RowDistribution, entropy, log_sum_squares, mean_logit)

WS_ENTRY(cross_entropy_totals, const Criterion& criterion, Index classes, const TensorView& workspace) {
  cross_entropy_totals(criterion.labels, classes, workspace, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_rows, const Criterion& criterion, const TensorView& logits, const TensorView& row_loss,
         const OptionalTensor& row_z_loss, const OptionalTensor& row_accuracy, const OptionalTensor& predicted,
         const OptionalTensor& statistics, const OptionalTensor& upstream, const OptionalTensor& grad_logits) {
  CrossEntropyRows tensors{logits, {row_loss, row_z_loss, row_accuracy}, predicted, statistics};
  if (grad_logits) tensors.gradient = {upstream, *grad_logits};
  cross_entropy_rows(tensors, criterion.labels, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_exponentials, const Criterion& criterion, const TensorView& powers,
         const OptionalTensor& more_powers, const TensorView& runs, const TensorView& picked,
         const TensorView& row_loss, const OptionalTensor& row_z_loss, const OptionalTensor& upstream,
         const TensorView& row_scale) {
  cross_entropy_exponentials({powers, more_powers, runs, picked, {row_loss, row_z_loss}, upstream, row_scale},
                             criterion.labels, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_cast_exponentials, const Criterion& criterion, const Prefixed<Quantized>& powers,
         const TensorView& runs, const TensorView& picked, const TensorView& row_loss,
         const OptionalTensor& row_z_loss, const OptionalTensor& upstream, const TensorView& row_scale) {
  cross_entropy_cast_exponentials({powers, runs, picked, {row_loss, row_z_loss}, upstream, row_scale},
                                  criterion.labels, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_reduce, const TensorView& row_loss, const OptionalTensor& row_z_loss,
         const OptionalTensor& row_accuracy, const TensorView& loss, const OptionalTensor& z_loss,
         const OptionalTensor& accuracy, const TensorView& batch_totals, const TensorView& workspace,
         std::string_view backend) {
  cross_entropy_reduce({row_loss, row_z_loss, row_accuracy}, batch_totals, {loss, z_loss, accuracy}, workspace,
                       execution_on(loss, backend));
}

WS_ENTRY(cross_entropy_backward, const Criterion& criterion, const TensorView& logits, const TensorView& statistics,
         const TensorView& upstream, const TensorView& grad_logits) {
  cross_entropy_backward(logits, statistics, criterion.labels, {upstream, grad_logits}, criterion.options,
                         criterion.execution());
}

WS_ENTRY(cross_entropy_summarise, const Criterion& criterion, const ClassBand& band, bool moments) {
  cross_entropy_summarise(band, moments, criterion.labels, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_merge, const Criterion& criterion, const TensorView& parts, Index classes,
         const TensorView& merged, const OptionalTensor& row_loss, const OptionalTensor& row_z_loss,
         const OptionalTensor& row_accuracy, const OptionalTensor& predicted, const RowDistribution& distribution) {
  CrossEntropyMerge tensors{parts, classes, merged, {}, predicted, distribution};
  if (row_loss) tensors.terms = {*row_loss, row_z_loss, row_accuracy};
  cross_entropy_merge(tensors, criterion.labels, criterion.options, criterion.execution());
}

WS_ENTRY(cross_entropy_band_backward, const Criterion& criterion, const ClassBand& band,
         const OptionalTensor& upstream, const OptionalTensor& grad_entropy, const TensorView& grad_logits) {
  cross_entropy_band_backward(band, {{upstream, grad_logits}, grad_entropy}, criterion.labels, criterion.options,
                              criterion.execution());
}

WS_ENTRY(scale_gradient, const TensorView& x, const TensorView& factor, const TensorView& y) {
  scale_gradient(x, factor, y, execution_on(x, {}));
}

WS_EXPORT(cross_entropy_workspace_bytes, workspace_bytes)

}  // namespace warpsmith::ffi
