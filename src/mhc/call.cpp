#include "mhc/call.hpp"

#include <algorithm>
#include <utility>

namespace warpsmith::mhc {
namespace {

/// Into how many shares the projection's backward pass cuts the tokens. An SM holds one of its blocks, so this
/// fills the last wave as well as it can, given that each share costs a row of partial sums.
Index token_parts(const Shape& shape, int sm_count) {
  constexpr Index kCostInTokens = 32;
  const Index bands = ceil_div(shape.padded_columns(), kBandColumns) * (shape.padded_mixes() / kMixGroup);
  const auto time = [&](Index parts) {
    return ceil_div(bands * parts, sm_count) * (ceil_div(shape.tokens, parts) + kCostInTokens);
  };
  Index best = 1;
  for (Index parts = 2; parts <= std::min<Index>(sm_count, shape.tokens / kCostInTokens); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

/// With a null `start`, only the size and the counts have meaning.
Workspace lay_out(const Shape& shape, Index repeat, bool backward, const DeviceInfo& device, void* start) {
  Workspace workspace;
  const auto take = [&](Index floats) -> float* {
    const Index offset = std::exchange(workspace.bytes, workspace.bytes + round_up(floats * 4, 256));
    return start == nullptr || floats == 0 ? nullptr : static_cast<float*>(start) + (offset / 4);
  };
  const Index weights = shape.padded_mixes() * shape.padded_columns();
  const Index rows = weights > 0 ? shape.tokens * shape.pitch() : 0;
  const Index square = Index{shape.streams} * shape.streams;
  if (device.device.type == DeviceType::kCuda && weights > 0) {
    workspace.slabs = ceil_div(shape.padded_columns(), kSlabColumns);
    if (backward) workspace.parts = token_parts(shape, device.sm_count);
  }
  workspace.weights = take(weights);
  if (!backward) {
    workspace.sums = take(workspace.slabs * rows);
    return workspace;
  }
  workspace.grad_weights = take(workspace.parts * weights);
  workspace.factors = take(rows);
  if (shape.mixes > 0) workspace.terms = take((shape.mixes + shape.scales()) * shape.tokens);
  if (repeat > 0) workspace.divisors = take(((2 * repeat) - 1) * shape.streams * shape.tokens);
  if (weights > 0) {
    workspace.logits = {take(shape.tokens * square), square, shape.streams};
    workspace.grad_pre = {take(shape.tokens * shape.streams), shape.streams};
    workspace.grad_mixes = {take(shape.tokens * shape.mixes), shape.mixes};
  }
  return workspace;
}

}  // namespace

Op<Kernels> make_op(std::string_view name) {
  return Op<Kernels>(name, {{&kCpuBackend, &kCpu}, WS_IF_CUDA({&kCudaBackend, &kCuda})});
}

void Call::size_from(std::string_view name, const TensorView& residual) {
  check(name, residual).rank(3, 3);
  set_streams(name, residual.size(1));
  check.require(residual.size(2) >= 1, name, " has width 0, expected 1 or more");
  shape.tokens = residual.size(0);
  shape.width = residual.size(2);
}

void Call::set_streams(std::string_view name, Index streams) {
  check.require(streams >= 1 && streams <= kMhcMaxStreams, name, " has ", streams, " streams, expected 1 to ",
                kMhcMaxStreams);
  shape.streams = static_cast<int>(streams);
}

StreamRows Call::input(std::string_view name, const OptionalTensor& tensor,
                       std::initializer_list<Index> expected) const {
  check(name, tensor).floating().shape(expected);
  return as_streams(tensor);
}

StreamRows Call::output(std::string_view name, const OptionalTensor& tensor,
                        std::initializer_list<Index> expected) const {
  check(name, tensor).floating().shape(expected).output();
  return as_streams(tensor);
}

StreamRows Call::fp32_output(std::string_view name, const OptionalTensor& tensor,
                             std::initializer_list<Index> expected) const {
  check(name, tensor).dtype(DType::kFloat32);
  return output(name, tensor, expected);
}

MhcOptions Call::checked(const MhcOptions& options) const {
  check.require_not_negative("rms_eps", options.rms_eps);
  check.require_not_negative("pre_eps", options.pre_eps);
  check.require_not_negative("sinkhorn_eps", options.sinkhorn_eps);
  check.require_finite("post_mult", options.post_mult);
  check.require(options.repeat >= 1, "repeat is ", options.repeat, ", expected 1 or more");
  return options;
}

Workspace Call::workspace(const TensorView& tensor, Index repeat, bool backward) const {
  const DeviceInfo device = device_info(device_);
  void* start = check("workspace", tensor).workspace(lay_out(shape, repeat, backward, device, nullptr).bytes);
  return lay_out(shape, repeat, backward, device, start);
}

}  // namespace warpsmith::mhc

std::int64_t warpsmith::mhc_workspace_bytes(const MhcSizes& sizes, bool backward, Device device) {
  const mhc::Shape shape{sizes.tokens, static_cast<int>(sizes.streams), sizes.width, static_cast<int>(sizes.mixes)};
  return mhc::lay_out(shape, sizes.repeat, backward, device_info(device), nullptr).bytes;
}
