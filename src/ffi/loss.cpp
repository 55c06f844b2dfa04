// The labels and options of cross-entropy come first in every call, in one order.

#include "ffi/choice.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

Reduction to_reduction(std::string_view name) {
  using enum Reduction;
  return to_choice<Reduction>("cross_entropy: reduction", name, {{"mean", kMean}, {"sum", kSum}, {"none", kNone}});
}

// Gathers the leading arguments into structs for `Step`.
template <auto Step>
struct WithLabels;

template <class... Rest, void (*Step)(const Labels&, const CrossEntropyOptions&, const Execution&, Rest...)>
struct WithLabels<Step> {
  static void call(const TensorView& target, const OptionalTensor& class_weight, const TensorView& totals,
                   Index ignore_index, std::string_view reduction, float label_smoothing,
                   std::optional<float> softcap, float z_loss, bool token_scaling, std::string_view backend,
                   Rest... rest) {
    Step({target, class_weight, totals},
         {ignore_index, to_reduction(reduction), label_smoothing, softcap, z_loss, token_scaling},
         execution_on(totals, backend), rest...);
  }
};

void totals(const Labels& labels, const CrossEntropyOptions& options, const Execution& execution, Index classes,
            const TensorView& workspace) {
  cross_entropy_totals(labels, classes, workspace, options, execution);
}

void rows(const Labels& labels, const CrossEntropyOptions& options, const Execution& execution,
          const TensorView& logits, const TensorView& row_loss, const OptionalTensor& row_z_loss,
          const OptionalTensor& row_accuracy, const OptionalTensor& predicted, const OptionalTensor& statistics,
          const OptionalTensor& upstream, const OptionalTensor& grad_logits) {
  CrossEntropyRows tensors{logits, {row_loss, row_z_loss, row_accuracy}, predicted, statistics};
  if (grad_logits) tensors.gradient = {upstream, *grad_logits};
  cross_entropy_rows(tensors, labels, options, execution);
}

void exponentials(const Labels& labels, const CrossEntropyOptions& options, const Execution& execution,
                  const TensorView& powers, const OptionalTensor& more_powers, const TensorView& runs,
                  const TensorView& picked, const TensorView& row_loss, const OptionalTensor& row_z_loss,
                  const OptionalTensor& upstream, const TensorView& row_scale) {
  cross_entropy_exponentials({powers, more_powers, runs, picked, {row_loss, row_z_loss}, upstream, row_scale},
                             labels, options, execution);
}

void backward(const Labels& labels, const CrossEntropyOptions& options, const Execution& execution,
              const TensorView& logits, const TensorView& statistics, const TensorView& upstream,
              const TensorView& grad_logits) {
  cross_entropy_backward(logits, statistics, labels, {upstream, grad_logits}, options, execution);
}

void reduce(const TensorView& row_loss, const OptionalTensor& row_z_loss, const OptionalTensor& row_accuracy,
            const TensorView& loss, const OptionalTensor& z_loss, const OptionalTensor& accuracy,
            const TensorView& batch_totals, const TensorView& workspace, std::string_view backend) {
  cross_entropy_reduce({row_loss, row_z_loss, row_accuracy}, batch_totals, {loss, z_loss, accuracy}, workspace,
                       execution_on(loss, backend));
}

Index workspace_bytes() { return kCrossEntropyWorkspaceBytes; }

void scale(const TensorView& x, const TensorView& factor, const TensorView& y) {
  scale_gradient(x, factor, y, execution_on(x, {}));
}

}  // namespace

WS_EXPORT(cross_entropy_workspace_bytes, workspace_bytes)
WS_EXPORT(cross_entropy_totals, WithLabels<totals>::call)
WS_EXPORT(cross_entropy_rows, WithLabels<rows>::call)
WS_EXPORT(cross_entropy_exponentials, WithLabels<exponentials>::call)
WS_EXPORT(cross_entropy_reduce, reduce)
WS_EXPORT(cross_entropy_backward, WithLabels<backward>::call)
WS_EXPORT(scale_gradient, scale)

}  // namespace warpsmith::ffi
