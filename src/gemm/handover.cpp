#include "gemm/handover.hpp"

#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "gemm/call_builder.hpp"

namespace warpsmith::handover {
namespace {

class Builder : public CallBuilder {
 public:
  Builder(const TensorView& result, Index rows, const std::optional<SafeGroups>& groups,
          const OptionalTensor& gather)
      : CallBuilder("grouped_mm", result.device(), result.dtype()) {
    call.a = sized("a", rows, 0);
    set_rows(groups ? std::optional(groups->groups) : std::nullopt, gather);
    ends.groups = call.groups;
    if (!groups) return;
    check.require(!groups->groups.masked && call.groups.count > 0, "the groups are masked or none, expected ends");
    ends.ends = check("safe ends", groups->ends)
                    .dtype(DType::kInt32)
                    .shape({call.groups.count + 1})
                    .contiguous<std::int32_t>();
  }

  template <class Pass>
  void run(const Pass& pass, const Execution& execution) const {
    if (device().type == DeviceType::kCpu) return run_pass(pass);
    [[maybe_unused]] const Target target{device_info(device()), execution.stream};
    const DeviceGuard guard(device());
    WS_IF_CUDA(launch(pass, target));
  }

  void finish(Argument argument, const TensorView& sums, const Execution& execution) const {
    const auto* const data = argument.dtype(DType::kBFloat16).contiguous<BFloat16>();
    const TileSchedule schedule = call.schedule(1, 1);
    if (suits_wide_epilogue(call) && reinterpret_cast<std::uintptr_t>(sums.data()) % 16 == 0) {
      run(Finishing<kWideEpilogue>{call, schedule, ends, data}, execution);
    } else {
      run(Finishing<1>{call, schedule, ends, data}, execution);
    }
  }

  Ends ends;
};

}  // namespace

bool is_untuned(std::string_view op, Device device) {
  const Request request = require_op(op).request({});
  if (request.names_op) return false;
#ifdef WARPSMITH_WITH_CUTLASS
  // The commonest case, at the least cost to the host.
  if (request.backend.empty() && kSm90Backend.capability.holds(device_info(device))) return false;
#endif
  return explain_backend(op, device).backend == kCudaBackend.name;
}

void write_ends(const Groups& groups, Index rows, int granule, const TensorView& ends, const Execution& execution) {
  Builder builder(ends, rows, SafeGroups{groups, ends}, {});
  builder.call.groups.granule = builder.ends.groups.granule = granule;
  builder.require_valid_bounds(execution);
  builder.run(builder.ends, execution);
}

void gather_rows(const TensorView& from, const OptionalTensor& gather, const std::optional<SafeGroups>& groups,
                 const TensorView& to, const Execution& execution) {
  Builder builder(to, from.size(0), groups, gather);
  GemmCall& call = builder.call;
  call.a = CallBuilder::matrix(builder.check("a", from).dtype(DType::kUInt8).rank(2, 2), from);
  call.out = CallBuilder::matrix(
      builder.check("out", to).dtype(DType::kUInt8).shape({call.groups.rows, call.a.columns}), to);
  for (const Matrices& rows : {call.a, call.out}) {
    const bool aligned = (reinterpret_cast<std::uintptr_t>(rows.data) | rows.row_stride | rows.columns) % 16 == 0;
    builder.check.require(aligned && rows.column_stride == 1,
                          "rows are not in aligned 16-byte pieces, expected so");
  }
  builder.run(Gathering{call, builder.ends}, execution);
}

void finish_rows(const TensorView& sums, const std::optional<SafeGroups>& groups, const OptionalTensor& bias,
                 const TensorView& out, const Execution& execution) {
  Builder builder(out, sums.size(0), groups, {});
  Argument argument = builder.check("sums", sums).rank(2, 2);
  builder.call.b = builder.sized("b", 0, sums.size(1));
  builder.set_steps({.a = sums, .b = Parts{}, .bias = bias}, out.dtype());
  builder.check("out", out).floating();
  builder.set_output(output::Store{out});
  builder.finish(argument, sums, execution);
}

void finish_weight_gradient(const TensorView& sums, const std::optional<SafeGroups>& groups, Index rows,
                            const TensorView& out, const OptionalTensor& out_pointers, bool accumulate,
                            const Execution& execution) {
  Builder builder(out, rows, groups, {});
  Argument argument = builder.check("sums", sums).rank(3, 3);
  argument.shape({builder.call.groups.count, sums.size(1), sums.size(2)});
  builder.call.a = builder.sized("a", rows, sums.size(1));
  builder.call.b = builder.sized("b", rows, sums.size(2));
  builder.check("out", out).floating();
  builder.set_weight_gradient(out, out_pointers, accumulate);
  builder.finish(argument, sums, execution);
}

}  // namespace warpsmith::handover
