#include "loss/divergence.hpp"

#include "core/registry.hpp"
#include "loss/divergence_checks.hpp"

namespace warpsmith {
namespace {

Op<DivergenceKernels> make_op(std::string_view name) {
  return {name, {{&kCpuBackend, &kDivergenceCpu}, WS_IF_CUDA({&kCudaBackend, &kDivergenceCuda})}};
}

const Op<DivergenceKernels> kKlDiv = make_op("kl_div");
const Op<DivergenceKernels> kJsd = make_op("jsd");

double* checked_partials(Argument workspace) {
  return static_cast<double*>(workspace.workspace(kDivergenceWorkspaceBytes));
}

DivergenceInputs checked_kl(const Arguments& check, const TensorView& log_q, const TensorView& target,
                            const KlDivOptions& options) {
  check.require_not_negative("eps", options.eps);
  return {.own = check("log_q", log_q).floating().rows(),
          .other = check("target", target).like(log_q).rows(),
          .divergence = Divergence::kl(options.log_target, options.eps)};
}

double kl_divisor(const TensorView& log_q, KlReduction reduction) {
  if (reduction == KlReduction::kMean) return static_cast<double>(log_q.numel());
  return reduction == KlReduction::kBatchMean && log_q.rank() > 0 ? static_cast<double>(log_q.size(0)) : 1;
}

template <class Tensors>
DivergenceInputs checked_jsd(const Arguments& check, const Tensors& tensors, const JsdOptions& options) {
  const Rows log_q = check("log_q", tensors.log_q).floating().rank(1, TensorView::kMaxRank).rows();
  const Rows log_p = check("log_p", tensors.log_p).like(tensors.log_q).rows();
  return checked_jsd(check, log_q, log_p, tensors.labels, options);
}

// Writes the gradient of each side that has a place for one.
void run_backward(const Op<DivergenceKernels>& op, DivergenceBackwardCall call, const TensorView& log_q,
                  Argument grad_own, Argument grad_other, const Execution& execution) {
  const Rows other = grad_other.like(log_q).output().rows();
  call.grad_own = grad_own.like(log_q).output().rows();
  if (call.grad_own) op.run(&DivergenceKernels::backward, call, log_q.device(), execution);
  call.inputs = call.inputs.swapped();
  call.grad_own = other;
  if (call.grad_own) op.run(&DivergenceKernels::backward, call, log_q.device(), execution);
}

}  // namespace

void kl_div_forward(const KlDivForward& tensors, const KlDivOptions& options, const Execution& execution) {
  const TensorView& log_q = tensors.log_q;
  const Arguments check(kKlDiv.name(), log_q.device());
  DivergenceForwardCall call{checked_kl(check, log_q, tensors.target, options)};
  if (options.reduction == KlReduction::kNone) {
    call.terms = check("loss", tensors.loss).dtype(DType::kFloat32).shape(log_q.shape()).output().rows();
  } else {
    call.total = {.partials = checked_partials(check("workspace", tensors.workspace)),
                  .divisor = kl_divisor(log_q, options.reduction),
                  .loss = checked_scalar(check("loss", tensors.loss))};
  }
  kKlDiv.run(&DivergenceKernels::forward, call, log_q.device(), execution);
}

void kl_div_backward(const KlDivBackward& tensors, const KlDivOptions& options, const Execution& execution) {
  const TensorView& log_q = tensors.log_q;
  const Arguments check(kKlDiv.name(), log_q.device());
  DivergenceBackwardCall call{checked_kl(check, log_q, tensors.target, options)};
  if (options.reduction == KlReduction::kNone) {
    call.upstream = check("grad_loss", tensors.grad_loss).dtype(DType::kFloat32).shape(log_q.shape()).rows();
  } else {
    call.grad_loss = checked_scalar(check("grad_loss", tensors.grad_loss));
    call.scale = static_cast<float>(1 / greater(kl_divisor(log_q, options.reduction), 1));
  }
  run_backward(kKlDiv, call, log_q, check("grad_log_q", tensors.grad_log_q),
               check("grad_target", tensors.grad_target), execution);
}

void jsd_forward(const JsdForward& tensors, const JsdOptions& options, const Execution& execution) {
  const Device device = tensors.log_q.device();
  const Arguments check(kJsd.name(), device);
  DivergenceForwardCall call{checked_jsd(check, tensors, options)};
  const Index rows = call.inputs.own.count;
  call.total = {.partials = checked_partials(check("workspace", tensors.workspace)),
                .mask = call.inputs.mask,
                .labelled_rows = tensors.labels ? rows : 0,
                .divisor = static_cast<double>(rows),
                .loss = checked_scalar(check("loss", tensors.loss)),
                .weight = checked_scalar(check("row_weight", tensors.row_weight))};
  kJsd.run(&DivergenceKernels::forward, call, device, execution);
}

void jsd_backward(const JsdBackward& tensors, const JsdOptions& options, const Execution& execution) {
  const Arguments check(kJsd.name(), tensors.log_q.device());
  const DivergenceBackwardCall call{.inputs = checked_jsd(check, tensors, options),
                                    .grad_loss = checked_scalar(check("grad_loss", tensors.grad_loss)),
                                    .row_weight = checked_scalar(check("row_weight", tensors.row_weight))};
  run_backward(kJsd, call, tensors.log_q, check("grad_log_q", tensors.grad_log_q),
               check("grad_log_p", tensors.grad_log_p), execution);
}

}  // namespace warpsmith
