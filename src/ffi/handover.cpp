#include "gemm/handover.hpp"

#include "core/environment.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

std::optional<handover::SafeGroups> safe_groups(const OptionalTensor& bounds, Index alignment,
                                                const OptionalTensor& ends) {
  if (!bounds || !ends) return std::nullopt;
  return handover::SafeGroups{{*bounds, alignment}, *ends};
}

bool is_untuned(std::string_view op, int gpu) { return handover::is_untuned(op, {DeviceType::kCuda, gpu}); }

bool is_strict() { return environment_flag("WARPSMITH_STRICT"); }

void write_ends(const TensorView& bounds, Index alignment, const TensorView& ends, Index rows, int granule) {
  handover::write_ends({bounds, alignment}, rows, granule, ends, execution_on(ends, {}));
}

void gather_rows(const OptionalTensor& bounds, Index alignment, const OptionalTensor& ends, const TensorView& from,
                 const OptionalTensor& gather, const TensorView& to) {
  handover::gather_rows(from, gather, safe_groups(bounds, alignment, ends), to, execution_on(to, {}));
}

void finish_rows(const OptionalTensor& bounds, Index alignment, const OptionalTensor& ends, const TensorView& sums,
                 const OptionalTensor& bias, const TensorView& out) {
  handover::finish_rows(sums, safe_groups(bounds, alignment, ends), bias, out, execution_on(out, {}));
}

void finish_weight_gradient(const OptionalTensor& bounds, Index alignment, const OptionalTensor& ends, Index rows,
                            const TensorView& sums, const TensorView& out, const OptionalTensor& pointers,
                            bool accumulate) {
  handover::finish_weight_gradient(sums, safe_groups(bounds, alignment, ends), rows, out, pointers, accumulate,
                                   execution_on(out, {}));
}

}  // namespace

WS_EXPORT(is_untuned, is_untuned)
WS_EXPORT(is_strict, is_strict)
WS_EXPORT(handover_ends, write_ends)
WS_EXPORT(handover_gather, gather_rows)
WS_EXPORT(handover_rows, finish_rows)
WS_EXPORT(handover_weight_gradient, finish_weight_gradient)

}  // namespace warpsmith::ffi
