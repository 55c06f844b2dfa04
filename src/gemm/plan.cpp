#include "gemm/plan.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace warpsmith {
namespace {

constexpr int kColumnsWorthOfA = 48;  // Loading A costs the same however wide the tile is.

/// TMA and the 16-byte accesses beside it want contiguous rows that start and end on 16-byte boundaries.
bool in_whole_pieces(const Matrices& matrix, int groups) {
  const auto whole = [&](Index elements) { return elements > 0 && elements * matrix.element_bytes() % 16 == 0; };
  return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && matrix.column_stride == 1 &&
         whole(matrix.columns) && (matrix.rows == 1 || whole(matrix.row_stride)) &&
         (groups == 1 || whole(matrix.group_stride)) &&
         matrix.row_stride * matrix.element_bytes() < (Index{1} << 32U) &&
         matrix.group_stride * matrix.element_bytes() < (Index{1} << 40U);
}

Matrices row_major(const Matrices& matrix) { return matrix.column_major() ? matrix.transposed() : matrix; }

/// Why the kernel cannot take the residual, parts or tail, or nothing. TMA loads those two into stages like b's.
std::string steps_objection(const GemmCall& call) {
  if (call.residual && call.a.element_bytes() == 1) return "beside FP8 operands it adds a residual only in place";
  const bool along_k = call.b.column_major() || call.b.element_bytes() == 1;
  const auto fits = [&](const Matrices& m) {
    return in_whole_pieces(along_k ? m.transposed() : m, call.groups.count);
  };
  for (int part = 0; part < call.parts.count; ++part) {
    if (!fits(call.parts.matrices[part])) return "b's parts are not all made of aligned rows along one axis";
  }
  if (call.has_tail() && !(in_whole_pieces(call.tail_a, 1) && fits(call.tail_b))) {
    return "the tail is not made of aligned rows along the axes that a and b have theirs";
  }
  return {};
}

/// The groups that have a result, and the rows of each, if all are the same size.
std::pair<Index, Index> typical_groups(const TileSchedule& schedule) {
  if (schedule.sums_rows) return {schedule.groups.count, schedule.rows};
  const Index busy = std::max(std::min(schedule.groups.count, schedule.rows), 1);
  return {busy, ceil_div(schedule.rows, busy)};
}

/// In proportion to the time that typical groups take.
Index cost(const TileSchedule& schedule, const DeviceInfo& device) {
  const auto [groups, rows] = typical_groups(schedule);
  const Index waves = ceil_div(groups * schedule.units(static_cast<int>(rows)), device.sm_count);
  return waves * (schedule.tile_columns + kColumnsWorthOfA);
}

}  // namespace

Index most_units(const TileSchedule& schedule) {
  if (schedule.sums_rows) return Index{schedule.groups.count} * schedule.units(schedule.rows);
  const Index unit_rows = Index{schedule.tile_rows} * schedule.cluster;
  return ((schedule.rows / unit_rows) + std::min(schedule.group_count(), schedule.rows)) * schedule.column_tiles();
}

std::string hopper_objection(const GemmCall& call, const DeviceInfo& /*device*/) {
  if (call.a.dtype == DType::kFloat32) return "it multiplies bfloat16 and float16, not float32";
  const bool widens = call.epilogue == Epilogue::kScatter && call.out.dtype == DType::kFloat32;

  const bool mixes = (!call.sums_rows && !widens && call.out.dtype != call.a.dtype) ||
                     (call.bias && call.bias.dtype != call.a.dtype);
  if (mixes && call.a.element_bytes() > 1) {
    return concat("its products of ", to_string(call.a.dtype),
                  " operands have a bias and results of that dtype alone");
  }
  if (most_units(call.schedule(kHopperTileRows, kPanel)) == 0) return {};
  if (!call.a || !call.b) return "an operand is empty";
  if (call.epilogue == Epilogue::kExponentials && !call.b.column_major()) return "head's rows are not contiguous";
  const int groups = call.groups.count;
  const bool dense_groups = call.sums_rows && !call.out_pointers;
  struct Operand {
    const char* name;
    Matrices matrix;
    int groups = 1;
  };
  for (const Operand& operand :
       {Operand{"a", call.a},
        {"b", call.sums_rows ? call.b : row_major(call.b), call.sums_rows ? 1 : groups},
        {"the result", call.sums_rows ? row_major(call.out) : call.out, dense_groups ? groups : 1},
        {"bias", call.bias},
        {"residual", call.residual},
        {"preactivation", call.preactivation},
        {"grad_preactivation", call.grad_preactivation}}) {
    // FP8 operands have been copied if TMA could not read them.
    if (operand.matrix && operand.matrix.element_bytes() > 1 && !in_whole_pieces(operand.matrix, operand.groups)) {
      return concat(operand.name, " is not made of contiguous rows that start and end on 16-byte boundaries");
    }
  }
  return steps_objection(call);
}

HopperPlan plan_hopper(const GemmCall& call, const DeviceInfo& device) {
  TileSchedule schedule = call.schedule(kHopperTileRows, 256);
  const TileSchedule narrow = call.schedule(kHopperTileRows, 128);
  const auto [groups, rows] = typical_groups(schedule);
  const Index tiles = groups * schedule.units(static_cast<int>(rows));
  // Short groups only stream their weights, and any number of them may be idle, so they want tiles to spare.
  const bool streams = !call.sums_rows && rows <= kHopperTileRows;
  const bool too_few = streams && tiles < Index{4} * device.sm_count;
  if (call.stores() && call.a.element_bytes() == 2 && (too_few || cost(narrow, device) < cost(schedule, device)))
    schedule = narrow;
  // A cluster saves loads where tiles stand above each other, and gains nothing on a single wave.
  if (rows > kHopperTileRows && tiles > device.sm_count && device.resident_clusters(2) > 0) schedule.cluster = 2;
  const Index clusters = std::min<Index>(most_units(schedule), device.resident_clusters(schedule.cluster));
  return {schedule, clusters * schedule.cluster, !streams && counts_tiles(call)};
}

bool hopper_is_quickest(const Proposal& proposal, const DeviceInfo& device) {
  const GemmCall& call = *proposal.call;
  if (!hopper_objection(call, device).empty()) return false;
  if (!proposal.has_rival) return true;
  // In microseconds, from products of 512 to 8192 rows on an H200.
  constexpr double kWideStage = 0.74;  // Of a tile of 128 x 256, which cuBLAS matches.
  constexpr double kLaunch = 10;       // The host's time for it, which is what small products wait for.
  constexpr double kByte = 1 / 2.5e6;
  // The last tile's epilogue has no next tile to hide under.
  const double drain = call.epilogue == Epilogue::kGluBackward ? 15 : 3;
  const TileSchedule schedule = plan_hopper(call, device).schedule;
  const auto stages = static_cast<double>(ceil_div(schedule.depth, kPanel));
  const double elements = static_cast<double>(schedule.rows) * call.b.columns;
  const double fused = static_cast<double>(cost(schedule, device)) / (256 + kColumnsWorthOfA) * stages * kWideStage;
  const double product = elements / (kHopperTileRows * 256) / device.sm_count * stages * kWideStage;
  // Each of these steps passes over the 16-bit product about twice.
  const int passes = (call.has_tail() ? 1 : 0) + (call.residual ? 1 : 0) + (call.gates() ? 1 : 0) +
                     (call.parts.along_k ? call.parts.count - 1 : 0);
  const int launches = passes + (call.parts.along_k ? 0 : std::max(call.parts.count - 1, 0));
  return fused + drain < product + (launches * kLaunch) + (passes * 4 * elements * kByte);
}

}  // namespace warpsmith
