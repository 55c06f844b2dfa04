#include "engram/lookup.hpp"

#include <climits>

#include "core/host_values.hpp"
#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "warpsmith/engram.hpp"

namespace warpsmith {
namespace {

using namespace engram;

struct OnCpu {
  static constexpr int kLanes = 16;

  static Floats<kLanes> read(const Vector& row, Index column, Index width) {
    Floats<kLanes> values{};
    for (int lane = 0; lane < lesser(width - column, kLanes); ++lane) values[lane] = load_float(row, column + lane);
    return values;
  }

  static void write(const Vector& row, Index column, Index width, const Floats<kLanes>& values) {
    for (int lane = 0; lane < lesser(width - column, kLanes); ++lane) store_float(row, column + lane, values[lane]);
  }

  template <class Pass>
  static void run(const Pass& pass, const Target& /*target*/) {
    run_pass(pass);
  }
};

const LookupKernels kLookupCpu{gather_rows<OnCpu>, sum_rows<OnCpu>};
const Op<LookupKernels> kLookup("engram_lookup",
                                {{&kCpuBackend, &kLookupCpu}, WS_IF_CUDA({&kCudaBackend, &kLookupCuda})});

// A run is seldom longer than a sixteenth of the list, since each table has rows of its own. Such a run then has as
// many carries as a chunk has entries.
Index chunk_length(Index count) { return greater(static_cast<Index>(std::sqrt(count) / 4), 16); }

}  // namespace

void engram_lookup_forward(const TensorView& table, const TensorView& rows, const TensorView& out,
                           const Execution& execution) {
  const Device device = table.device();
  const Arguments check(kLookup.name(), device);
  check("table", table).floating().rank(2, 2);
  const Vector entries = check("rows", rows).dtype(DType::kInt32).rank(1, 1).vector();
  check("out", out).floating().shape({rows.numel(), table.size(1)}).output();
  const LookupCall call{as_streams(table), entries, as_streams(out), table.size(0), rows.numel(), table.size(1)};
  if (checks_values(device)) {
    const HostValues values(entries, call.count, device, execution.stream);
    for (Index entry = 0; entry < call.count; ++entry) {
      const int row = values.vector().at<int>(entry);
      check.require(row >= 0 && row < call.table_rows, "rows has ", row, ", expected 0 to ", call.table_rows - 1);
    }
  }
  kLookup.run(&LookupKernels::forward, call, device, execution);
}

Index engram_lookup_workspace_bytes(Index count, Index width) {
  return ceil_div(count, chunk_length(count)) * width * Index{sizeof(float)};
}

void engram_lookup_backward(const EngramLookupBackward& tensors, bool compact, const Execution& execution) {
  const Device device = tensors.grad_out.device();
  const Arguments check(kLookup.name(), device);
  check("grad_out", tensors.grad_out).floating().rank(2, 2);
  const Index count = tensors.grad_out.size(0);
  const Index width = tensors.grad_out.size(1);
  check("grad_table", tensors.grad_table).floating().rank(2, 2).output();
  check("grad_table", tensors.grad_table).shape({compact ? count : tensors.grad_table.size(0), width});
  void* carries = check("workspace", tensors.workspace).workspace(engram_lookup_workspace_bytes(count, width));
  const LookupGradientCall call{
      .grad_out = as_streams(tensors.grad_out),
      .sorted_rows = check("sorted_rows", tensors.sorted_rows).dtype(DType::kInt32).shape({count}).vector(),
      .order = check("order", tensors.order).dtype(DType::kInt64).shape({count}).vector(),
      .grad_table = as_streams(tensors.grad_table),
      .carries = {.data = carries, .row_stride = width},
      .table_rows = compact ? INT_MAX : tensors.grad_table.size(0),
      .count = count,
      .width = width,
      .chunk = chunk_length(count),
      .compact = compact};
  kLookup.run(&LookupKernels::backward, call, device, execution);
}

}  // namespace warpsmith
