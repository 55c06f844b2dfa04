#pragma once

// The kernel that stages a tile for each block of threads and hands it to a job, once for each output.

#include "device/launch.cuh"
#include "quant/cast.hpp"
#include "quant/encode_run.hpp"
#include "quant/staged_tile.cuh"

namespace warpsmith::quant {

/// A tile's extent on one axis.
struct Side {
  Index first;
  int live;  ///< How much of it is inside the values.
};

/// A tile's part of an output, and a thread's runs in that.
struct TilePart {
  Side lines;
  Side steps;

  template <class T>
  __device__ __forceinline__ TilePart(const StagedTile<T>& tile, const Encoded& out)
      : lines(side(out.transposed ? tile.corner.column : tile.corner.row, out.lines)),
        steps(side(out.transposed ? tile.corner.row : tile.corner.column, out.steps)) {}

  [[nodiscard]] __device__ __forceinline__ Index line(int index) const {
    return lines.first + ThreadRuns::line(index);
  }
  [[nodiscard]] __device__ __forceinline__ Index step() const { return steps.first + ThreadRuns::step(); }

  /// How many of the thread's runs are inside the values. They are its first.
  [[nodiscard]] __device__ __forceinline__ int live_runs() const {
    const int down = (lines.live - ThreadRuns::line(0) + (ThreadRuns::kLines - 1)) / ThreadRuns::kLines;
    return ThreadRuns::step() < steps.live ? lesser(down, ThreadRuns::kLines) : 0;
  }

 private:
  static __device__ __forceinline__ Side side(Index first, Index extent) {
    return {first, static_cast<int>(min(extent - first, Index{kTileSide}))};
  }
};

/// Floats that a tile holds as they are.
template <class T>
struct PlainStaging {
  using Staged = T;

  static __device__ __forceinline__ void fill(const StagedTile<T>& tile, const Source& source) {
    if (!tile.copy(source)) tile.template read<FloatReader<T>>(source);
  }
};

struct RoundedSwigluStaging {
  using Staged = BFloat16;

  static __device__ __forceinline__ void fill(const StagedTile<BFloat16>& tile, const Source& source) {
    tile.read<SwigluReader<BFloat16>>(source);
  }
};

/// Any source, in FP32.
struct WideStaging {
  using Staged = float;

  static __device__ __forceinline__ void fill(const StagedTile<float>& tile, const Source& source) {
    const bool as_it_is = !source.quantized && !source.swiglu && source.floats.dtype == DType::kFloat32;
    if (as_it_is && tile.copy(source)) return;
    with_reader(source, [&]<class Reader>(const Reader&) { tile.read<Reader>(source); });
  }
};

/// A job is made of (call, output, tile, table). It has `kBackwards`, the order of the tiles, and `run()`. When
/// that starts, each warp may read its own band of the tile, and the table is free.
template <class Staging, template <class> class Job>
__global__ void __launch_bounds__(kTileThreads, sizeof(typename Staging::Staged) == 2 ? 4 : 3)
    tile_kernel(const __grid_constant__ CastCall call, const TileGrid grid) {
  using T = Staging::Staged;
  extern __shared__ uint4 tile_memory[];  // NOLINT(modernize-avoid-c-arrays)
  __shared__ RunTable table;
  if (call.skip.raised()) return;
  const StagedTile<T> tile(tile_memory, grid.corner(Job<T>::kBackwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x));
  Staging::fill(tile, call.source);
  __syncwarp();
  Job<T>{call, call.first, tile, table}.run();
  if (call.outputs == 1) return;
  __syncthreads();
  Job<T>{call, call.second, tile, table}.run();
}

template <class Staging, template <class> class Job>
void launch_staged(const CastCall& call, const Target& target) {
  const TileGrid grid(call.source);
  launch<tile_kernel<Staging, Job>>(target, grid.shape(StagedTile<typename Staging::Staged>::kBytes), call, grid);
}

/// With 16-bit tiles where those hold every value.
template <template <class> class Job>
void launch_tiles(const CastCall& call, const Target& target) {
  const Source& source = call.source;
  const DType dtype = source.quantized || source.swiglu ? DType::kFloat32 : source.floats.dtype;
  if (dtype == DType::kBFloat16) {
    launch_staged<PlainStaging<BFloat16>, Job>(call, target);
  } else if (dtype == DType::kFloat16) {
    launch_staged<PlainStaging<Float16>, Job>(call, target);
  } else {
    launch_staged<WideStaging, Job>(call, target);
  }
}

}  // namespace warpsmith::quant
