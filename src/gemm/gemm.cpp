#include "gemm/gemm.hpp"

#include "core/registry.hpp"
#include "gemm/call_builder.hpp"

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

CallBuilder with_rows(std::string_view op, const TensorView& a, const Groups& groups,
                      const OptionalTensor& gather) {
  CallBuilder builder(op, a.device(), a.dtype());
  builder.call.a = CallBuilder::matrix(builder.check("a", a).floating().rank(2, 2), a);
  builder.set_rows(groups, gather);
  return builder;
}

CallBuilder with_product(std::string_view op, const GroupedProduct& product) {
  CallBuilder builder = with_rows(op, product.a, product.groups, product.gather);
  GemmCall& call = builder.call;
  Argument b = builder.check("b", product.b).dtype(call.a.dtype).rank(3, 3);
  call.b = CallBuilder::matrix(b.shape({call.groups.count, call.a.columns, product.b.size(2)}), product.b);
  builder.set_bias(product.bias);
  call.workspace = builder.check("workspace", product.workspace).workspace(grouped_workspace_bytes());
  return builder;
}

void run(const CallBuilder& builder, const Execution& execution) {
  builder.require_valid_bounds(execution);
  kGroupedMm.run(&GemmKernels::multiply, builder.call, builder.device(), execution);
}

}  // namespace

// A tile counter, then a tensor map for each discrete output, on a 128-byte boundary.
std::int64_t grouped_workspace_bytes(std::int64_t discrete_outputs) { return 256 + (128 * discrete_outputs); }

void grouped_mm(const GroupedProduct& product, const TensorView& out, const Execution& execution) {
  CallBuilder builder = with_product("grouped_mm", product);
  builder.set_store(out);
  run(builder, execution);
}

void grouped_mm_scatter(const GroupedProduct& product, const GroupedScatter& tensors, const Execution& execution) {
  CallBuilder builder = with_product("grouped_mm_scatter", product);
  builder.set_scatter(tensors);
  run(builder, execution);
}

void grouped_mm_glu(const GroupedProduct& product, const GroupedGlu& tensors, const GluOptions& options,
                    const Execution& execution) {
  CallBuilder builder = with_product("grouped_mm_glu", product);
  builder.set_glu(tensors, options);
  run(builder, execution);
}

void grouped_mm_glu_backward(const GroupedProduct& product, const GroupedGluBackward& tensors,
                             const GluOptions& options, const Execution& execution) {
  CallBuilder builder = with_product("grouped_mm_glu_backward", product);
  builder.set_glu_backward(tensors, options);
  run(builder, execution);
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

void head_exponentials(const HeadExponentials& tensors, const Execution& execution) {
  CallBuilder builder("head_exponentials", tensors.hidden.device(), DType::kBFloat16);
  const Arguments& check = builder.check;
  GemmCall& call = builder.call;
  call.a = CallBuilder::matrix(check("hidden", tensors.hidden).dtype(DType::kBFloat16).rank(2, 2), tensors.hidden);
  builder.set_rows({}, {});
  Argument head = check("head", tensors.head).dtype(DType::kBFloat16).rank(2, 2);
  call.b = CallBuilder::matrix(head.shape({tensors.head.size(0), call.a.columns}), tensors.head).transposed();
  builder.set_exponentials(tensors);
  call.workspace = check("workspace", tensors.workspace).workspace(grouped_workspace_bytes());
  run(builder, execution);
}

}  // namespace warpsmith
