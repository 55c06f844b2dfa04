#include <algorithm>
#include <array>
#include <vector>

#include "core/parallel.hpp"
#include "gemm/operand_runs.hpp"
#include "gemm/row_epilogue.hpp"

namespace warpsmith {
namespace {

constexpr int kRows = 128;
constexpr int kColumns = RowEpilogue<>::kColumns;
constexpr int kDepth = 64;

/// A tile's sums, and one step of its operands widened to float.
struct alignas(64) Scratch {
  std::array<std::array<float, kDepth>, kRows> a;
  std::array<std::array<float, kColumns>, kDepth> b;
  std::array<std::array<float, kColumns>, kRows> sums;
};

template <class T>
float element(const Run<T>& run, int index) {
  return index < run.count ? to_float(run.data[index * run.stride]) : 0.0F;
}

template <class T>
void widen_a(const GemmCall& call, const Tile& tile, int rows, int k0, Scratch& scratch) {
  if (call.sums_rows) {
    for (int k = 0; k < kDepth; ++k) {
      const Run<T> run = run_of_a<T, true>(call, tile, 0, k0 + k);
      for (int m = 0; m < rows; ++m) scratch.a[m][k] = element(run, m);
    }
    return;
  }
  for (int m = 0; m < rows; ++m) {
    const Run<T> run = run_of_a<T, true>(call, tile, m, k0);
    for (int k = 0; k < kDepth; ++k) scratch.a[m][k] = element(run, k);
  }
}

template <class T>
void widen_b(const GemmCall& call, const Tile& tile, int k0, Scratch& scratch) {
  for (int k = 0; k < kDepth; ++k) {
    for (int panel = 0; panel < kColumns; panel += kPanel) {
      const Run<T> run = run_of_b<T, true>(call, tile, k0 + k, panel, false);
      for (int n = 0; n < kPanel; ++n) scratch.b[k][panel + n] = element(run, n);
    }
  }
}

#if defined(__x86_64__) && !defined(__clang__)
[[gnu::target_clones("avx2", "default")]]
#endif
void multiply_step(Scratch& scratch, int rows, int depth) {
  // Spelled out, because compilers vectorise the plain loops along the depth, which is far slower.
  using Eight [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
  constexpr int kVectors = 8;
  for (int first = 0; first < kColumns; first += 8 * kVectors) {
    for (int m = 0; m < rows; ++m) {
      Eight partial[kVectors] = {};  // NOLINT(modernize-avoid-c-arrays): a template would drop the attributes.
      for (int k = 0; k < depth; ++k) {
        const auto* const b = reinterpret_cast<const Eight*>(&scratch.b[k][first]);
        for (int i = 0; i < kVectors; ++i) partial[i] += scratch.a[m][k] * b[i];
      }
      auto* const sums = reinterpret_cast<Eight*>(&scratch.sums[m][first]);
      for (int i = 0; i < kVectors; ++i) sums[i] += partial[i];
    }
  }
}

template <class T>
void run_tile(const GemmCall& call, const Tile& tile) {
  thread_local std::vector<Scratch> storage(1);
  Scratch& scratch = storage.front();
  const int live = std::clamp(tile.live - tile.row, 0, kRows);
  for (int m = 0; m < live; ++m) scratch.sums[m].fill(0.0F);
  for (int k = 0; k < tile.depth; k += kDepth) {
    widen_a<T>(call, tile, live, k, scratch);
    widen_b<T>(call, tile, k, scratch);
    multiply_step(scratch, live, std::min(kDepth, tile.depth - k));
  }
  for (int m = 0; m < std::min(kRows, tile.extent - tile.row); ++m) {
    const RowEpilogue epilogue(call, tile, m, scratch.sums[m].data());
    epilogue.store_dot(epilogue.finish(0, 1));
  }
}

void multiply(const GemmCall& call, const Target& /*target*/) {
  const TileSchedule schedule = call.schedule(kRows, kColumns);
  // The tiles of a batch run in order. Scattered rows may collide, so those with the same columns form one.
  const bool scatters = call.epilogue == Epilogue::kScatter;
  std::vector<std::vector<Tile>> batches(scatters ? schedule.column_tiles() : 0);
  for (int group = 0; group < schedule.group_count(); ++group) {
    const Tile first = schedule.first_tile(group, false);
    for (int unit = 0; unit < schedule.units(first.extent); ++unit) {
      const Tile tile = schedule.tile(first, unit, 0);
      (scatters ? batches[tile.column / kColumns] : batches.emplace_back()).push_back(tile);
    }
  }
  with_float_type(call.a.dtype, [&]<class T>(T) {
    parallel_for(std::ssize(batches), Index{kRows} * kColumns, [&](Index batch) {
      for (const Tile& tile : batches[batch]) run_tile<T>(call, tile);
    });
  });
}

}  // namespace

const GemmKernels kGemmCpu{multiply};

}  // namespace warpsmith
