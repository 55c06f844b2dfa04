#include "gemm/gemm.hpp"

#include <algorithm>

#include "core/plugin.hpp"
#include "core/registry.hpp"
#include "gemm/call_builder.hpp"
#include "gemm/plan.hpp"

namespace warpsmith {
namespace {

const Op<GemmKernels> kGroupedMm("grouped_mm", {
                                                   {&kCpuBackend, &kGemmCpu},
#ifdef WARPSMITH_WITH_CUDA
                                                   {&kCudaBackend, &kGemmCuda},
#endif
#ifdef WARPSMITH_WITH_CUTLASS
                                                   {&kSm90Backend, &kGemmSm90},
#endif
                                               });

CallBuilder with_rows(std::string_view op, const TensorView& a, const std::optional<Groups>& groups,
                      const OptionalTensor& gather) {
  CallBuilder builder(op, a.device(), a.dtype());
  builder.call.a = CallBuilder::matrix(builder.check("a", a).floating().rank(2, 2), a);
  builder.set_rows(groups, gather);
  return builder;
}

/// As [K, N].
Matrices checked_part(const CallBuilder& builder, const TensorView& part, const Parts& parts, bool grouped) {
  const GemmCall& call = builder.call;
  Argument argument = builder.check("b", part).dtype(call.a.dtype).rank(grouped ? 3 : 2, 3);
  const bool spans_k = !parts.transposed && parts.tensors.size() == 1;
  const Index rows = spans_k ? call.a.columns : part.size(-2);
  const Index columns = parts.transposed ? call.a.columns : parts.tensors.front().size(-1);
  const Matrices matrix = CallBuilder::matrix(
      part.rank() == 3 ? argument.shape({call.groups.count, rows, columns}) : argument.shape({rows, columns}),
      part);
  return parts.transposed ? matrix.transposed() : matrix;
}

void set_parts(CallBuilder& builder, const Parts& parts, bool grouped) {
  GemmCall& call = builder.call;
  builder.check.require_between("the number of b's parts", std::ssize(parts.tensors), 1, Parts::kMost);
  call.b = checked_part(builder, parts.tensors.front(), parts, grouped);
  if (parts.tensors.size() == 1) return;
  PartList& list = call.parts;
  list.along_k = !parts.transposed;
  Index total = 0;
  for (const TensorView& part : parts.tensors) {
    list.matrices[list.count] = checked_part(builder, part, parts, grouped);
    list.starts[list.count++] = builder.sized("b", total, 0).rows;
    total += part.size(-2);
  }
  builder.check.require(parts.transposed || total == call.a.columns, "b's parts have ", total,
                        " rows, expected the ", call.a.columns, " columns of a");
  (parts.transposed ? call.b.columns : call.b.rows) = builder.sized("b", total, 0).rows;
}

/// Whether no panel of columns, and no stage, would span two parts.
bool parts_fit_panels(const GemmCall& call) {
  const PartList& parts = call.parts;
  if (parts.count == 0) return true;
  const bool halves = parts.along_k || !call.pairs_panels() || call.out.columns % kPanel == 0;
  return halves && std::all_of(parts.starts.begin(), parts.starts.begin() + parts.count,
                               [](int start) { return start % kPanel == 0; });
}

/// A fusion stands back while a plug-in has the op whose work it would do.
bool takes_a_plugins_work(const GemmCall& call) {
  const Registrations plugins = registrations();
  const std::string_view op = call.glu.activation == Activation::kSilu ? "swiglu" : "geglu";
  return call.gates() && plugins && std::ranges::find(*plugins, op, &Registration::op) != plugins->end();
}

void run(const CallBuilder& builder, const Execution& execution) {
  builder.require_valid_bounds(execution);
  kGroupedMm.run(&GemmKernels::multiply, builder.call, builder.device(), execution);
}

}  // namespace

// A tile counter, then a tensor map for each discrete output, on a 128-byte boundary.
std::int64_t grouped_workspace_bytes(std::int64_t discrete_outputs) { return 256 + (128 * discrete_outputs); }

MatmulOutcome multiply_floats(std::string_view op, const Product& product, const Output& output,
                              const MatmulOptions& options, const Execution& execution) {
  using enum MatmulOutcome::Status;
  const auto* const a = std::get_if<TensorView>(&product.a);
  if (a == nullptr || std::holds_alternative<output::GluCast>(output) ||
      std::holds_alternative<output::ExponentialsCast>(output)) {
    fail(ErrorKind::kType, op, ": b is floats, expected it quantized since ", a == nullptr ? "a" : "y", " is");
  }
  CallBuilder builder = with_rows(op, *a, product.groups, product.gather);
  const GemmCall& call = builder.call;
  if (std::holds_alternative<output::Exponentials>(output)) builder.check("a", *a).dtype(DType::kBFloat16);
  set_parts(builder, std::get<Parts>(product.b), product.groups.has_value());
  builder.set_steps(product, a->dtype());
  builder.set_output(output);
  if (call.has_tail() && call.alpha) return builder.refuse(options, "a tail came with alpha, expected one of them");
  if (!parts_fit_panels(call)) {
    return builder.refuse(options, "a part or a half of b starts off a multiple of 64, expected each on one");
  }
  if (options.unless_slower) {
    const Proposal proposal{&call,
                            !product.groups && !product.gather && !product.alpha && execution.backend.empty()};
    if (proposal.has_rival && takes_a_plugins_work(call)) return {kSlower};
    if (!kGroupedMm.run(&GemmKernels::is_quickest, proposal, builder.device(), execution)) return {kSlower};
  }
  const Index bytes = counts_tiles(call) ? grouped_workspace_bytes() : 0;
  if (builder.workspace_bytes < bytes) return {kNeedsWorkspace, bytes};
  run(builder, execution);
  return {kDone, bytes};
}

bool suits_hopper(const TensorView& a, const TensorView& weight) {
  if (a.dtype() != weight.dtype() || a.numel() == 0 || weight.numel() == 0) return false;
  try {
    if (explain_backend("grouped_mm", a.device()).backend != kSm90Backend.name) return false;
    CallBuilder builder = with_rows("suits_hopper", a, {}, {});
    set_parts(builder, {{&weight, 1}, true}, false);
    GemmCall& call = builder.call;
    call.out = {call.a.data, call.a.rows, call.b.columns, call.b.columns, 1, 0, a.dtype()};
    return call.b.column_major() && hopper_objection(call, device_info(a.device())).empty();
  } catch (const Error&) {  // The call itself reports what is wrong with the selection or the operands.
    return false;
  }
}

void grouped_weight_gradient(const GroupedWeightGradient& tensors, bool accumulate, const Execution& execution) {
  CallBuilder builder = with_rows("grouped_weight_gradient", tensors.a, tensors.groups, tensors.gather);
  const Arguments& check = builder.check;
  GemmCall& call = builder.call;
  Argument b = check("b", tensors.b).dtype(call.a.dtype).rank(2, 2);
  call.b = CallBuilder::matrix(b.shape({call.groups.rows, tensors.b.size(1)}), tensors.b);
  builder.set_weight_gradient(tensors.out, tensors.out_pointers, accumulate);
  call.workspace = check("workspace", tensors.workspace)
                       .workspace(grouped_workspace_bytes(tensors.out_pointers ? call.groups.count : 0));
  run(builder, execution);
}

}  // namespace warpsmith
