// The casts that feed Hopper's FP8 matmuls, with fewer instructions than the tiles that take any format.

#include "quant/cast_kernels.hpp"
#include "quant/line_tile.cuh"

namespace warpsmith::quant {
namespace {

constexpr int kThreads = kLineLength;  // Each looks up one row.
constexpr int kWarps = kThreads / kWarpSize;

constexpr int kZeros = -1;
constexpr int kNans = -2;

// The row of the input, or what there is in its place.
__device__ __forceinline__ int row_to_copy(const Source& source, unsigned position) {
  if (position >= source.rows) return kZeros;
  const int index = source.gather ? source.gather.at<std::int32_t>(position) : static_cast<int>(position);
  return index >= source.input_rows ? kNans : max(index, kZeros);
}

__global__ void __launch_bounds__(kThreads, 6)
    bfloat16_lines_kernel(const __grid_constant__ CastCall call, const TileOrder order) {
  using Tile = LineTile<BFloat16>;
  __shared__ array<uint4, Tile::kChunks> memory;
  if (call.skip.raised()) return;
  const Tile tile(memory.data());
  const TilePlace place = order.place(blockIdx.x);
  const Matrix& x = call.source.floats;
  const unsigned band = threadIdx.x / kWarpSize * kWarpSize;
  const int row = row_to_copy(call.source, place.row + threadIdx.x);
  tile.copy_rows<kWarpSize>(band, static_cast<const BFloat16*>(x.data) + place.column, x.row_stride, row);
  Tile::finish_copies();
  if (row == kNans) {
#pragma unroll 1
    for (int i = 0; i < Tile::kRowChunks; ++i) tile.chunk(threadIdx.x, i) = {~0U, ~0U, ~0U, ~0U};
  }
  __syncwarp();

  unsigned amax = 0;
  if (call.first.block.line_shift > 0 || call.second.block.line_shift > 0) {
#pragma unroll
    for (int i = 0; i < kWarpSize; i += LineShare::kWarpLines) {
      amax = max(amax, amax_of<false>(tile.row_share(band + i)));
    }
  }
  amax = tile_amax(amax);

  const auto cast = [&](const Encoded& out) {
#pragma unroll 1
    for (unsigned first = band; first < band + kWarpSize; first += LineShare::kWarpLines) {
      cast_lines<true>(tile, place, first, out, out.transposed, out.block.line_shift, amax);
    }
  };
  cast(call.first);
  if (call.outputs == 2) cast(call.second);
}

// A tile of E4M3 codes in shared memory, with each row's scale. A barrier must come between `fill` and the rest.
struct CodeTile {
  using Tile = LineTile<std::uint8_t>;

  array<uint4, Tile::kChunks> memory;
  // The spare floats put the runs in other banks.
  array<Floats<kRun + 4>, kLineLength / kRun> row_scales;

  __device__ __forceinline__ Tile codes() { return Tile(memory.data()); }
  __device__ __forceinline__ float& scale(unsigned row) { return row_scales[row / kRun][row % kRun]; }

  __device__ __forceinline__ void fill(const Source& source, const TilePlace& place) {
    const Encoded& x = source.codes;
    const int row = row_to_copy(source, place.row + threadIdx.x);
    codes().copy_rows<kWarpSize>(warp_index() * kWarpSize, x.data + place.column, x.pitch, row);
    const float filler = row == kNans ? NAN : 0.0F;
    scale(threadIdx.x) = row < 0 ? filler : scale_at(x, row, place.column);
    Tile::finish_copies();
  }

  __device__ __forceinline__ Floats<kRun> unscaled(unsigned row, unsigned index) {
    const uint4 words = codes().chunk(row, index);
    return E4M3Codec::decode<kRun>({words.x, words.y, words.z, words.w});
  }

  // Of the thread's own row, so it needs no barrier.
  __device__ __forceinline__ unsigned row_amax() {
    float amax = 0;
#pragma unroll 2
    for (unsigned i = 0; i < Tile::kRowChunks; ++i) {
      for (const float value : unscaled(threadIdx.x, i ^ (threadIdx.x % Tile::kRowChunks / 2 * 2))) {
        amax = fmaxf(amax, fabsf(value));
      }
    }
    return bits_of(fmaxf(0.0F, fabsf(amax * scale(threadIdx.x))));
  }
};

// Into transposed data. The tile holds codes, so a thread gets two columns at once.
template <bool SharesScale>
__global__ void __launch_bounds__(kThreads, 5)
    e4m3_columns_kernel(const __grid_constant__ CastCall call, const TileOrder order) {
  __shared__ CodeTile tile;
  if (call.skip.raised()) return;
  const TilePlace place = order.place(blockIdx.x);
  tile.fill(call.source, place);
  const unsigned shared_amax = SharesScale ? tile_amax(tile.row_amax()) : 0;
  if constexpr (!SharesScale) __syncthreads();

#pragma unroll 1
  for (int index = warp_index(); index < CodeTile::Tile::kRowChunks; index += kWarps) {
    array<Floats<LineShare::kValues>, 2> columns;
    Floats<2> amaxes{};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 words = tile.codes().column_chunk(index, part);
      const auto pairs = E4M3Codec::decode<16>({words.x, words.y, words.z, words.w});
      const auto scales = Packet<float, 8>::load(&tile.scale(LineShare::step() + CodeTile::Tile::part_step(part)));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value = columns[i % 2][(8 * part) + (i / 2)] = pairs[i] * scales.element(i / 2);
        amaxes[i % 2] = fmaxf(amaxes[i % 2], fabsf(value));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = (index * kPacketBytes) + (2 * LineShare::line()) + i;
      store_share<true>(call.first, place.column + column, place.row, columns[i],
                        SharesScale ? shared_amax : line_amax(bits_of(amaxes[i])), SharesScale ? kWidestShift : 0);
    }
  }
}

// Into blocks of 128 x 1 whose data is not transposed. A thread has the same 16 columns of every 16th row, and
// decodes them twice, since they would not fit its registers.
__global__ void __launch_bounds__(kThreads, 8)
    e4m3_channels_kernel(const __grid_constant__ CastCall call, const TileOrder order) {
  constexpr unsigned kAcross = CodeTile::Tile::kRowChunks;
  constexpr unsigned kDown = kThreads / kAcross;
  __shared__ CodeTile tile;
  __shared__ array<array<Packet<float, kRun>, kAcross>, kWarps> by_warp;  // Amaxes, and then the multipliers.
  if (call.skip.raised()) return;
  const TilePlace place = order.place(blockIdx.x);
  const Encoded& out = call.first;
  tile.fill(call.source, place);
  __syncthreads();

  const unsigned index = threadIdx.x % kAcross;
  const auto values = [&](unsigned row) { return times<kRun>(tile.unscaled(row, index), tile.scale(row)); };
  Floats<kRun> amaxes{};
#pragma unroll 2
  for (unsigned row = threadIdx.x / kAcross; row < kLineLength; row += kDown) {
    const Floats<kRun> run = values(row);
#pragma unroll
    for (int i = 0; i < kRun; ++i) amaxes[i] = fmaxf(amaxes[i], fabsf(run[i]));
  }
#pragma unroll
  for (float& amax : amaxes) {
    amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, kAcross));
    amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, 2 * kAcross));
  }
  if (threadIdx.x % kWarpSize < kAcross) by_warp[warp_index()][index] = Packet<float, kRun>::rounded(amaxes);
  __syncthreads();

  const auto own_column = [&](int warp) -> float& { return reinterpret_cast<float*>(&by_warp[warp])[threadIdx.x]; };
  float amax = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) amax = fmaxf(amax, own_column(warp));
  const BlockScale scale = e4m3_scale(out.scaling, bits_of(amax));
  out.store_scale(out.scale_offset(place.row, place.column + threadIdx.x), scale.stored);
  own_column(0) = scale.multiplier;
  __syncthreads();

  const Floats<kRun> multipliers = by_warp[0][index].floats();
  const unsigned rows = min(static_cast<unsigned>(out.lines) - place.row, kLineLength);
#pragma unroll 2
  for (unsigned row = threadIdx.x / kAcross; row < rows; row += kDown) {
    Floats<kRun> run = values(row);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] *= multipliers[i];
    const Words<4> codes = E4M3Codec::encode<kRun>(run);
    auto* const line = reinterpret_cast<uint4*>(out.data + wide_product(place.row + row, out.pitch) + place.column);
    line[index] = {codes[0], codes[1], codes[2], codes[3]};
  }
}

bool has_fp8_channels(const Encoded& e) {
  return e.element == Element::kE4M3 && e.scaling.type == ScaleType::kFloat32 && !e.transposed &&
         e.block.line_shift == kWidestShift && e.shared.step_shift == 0;
}

bool is_writable(const Encoded& out) {
  return scales_by_amax(out) && out.data != nullptr && out.regular && fits_32_bits(out);
}

}  // namespace

bool casts_fp8_lines(const CastCall& call) {
  const Source& source = call.source;
  if (source.swiglu || call.given_scales || source.columns % kLineLength != 0 || !fits_32_bits(source.input_rows) ||
      !is_writable(call.first)) {
    return false;
  }
  if (source.quantized) {
    const Encoded& x = source.codes;
    return has_fp8_blocks(x) && x.regular && fits_32_bits(x) && !x.transposed && call.outputs == 1 &&
           (call.first.transposed ? has_fp8_lines_or_tiles(call.first) : has_fp8_channels(call.first));
  }
  return source.floats.dtype == DType::kBFloat16 && source.aligned && fits_32_bits(source.floats.row_stride) &&
         has_fp8_lines_or_tiles(call.first) &&
         (call.outputs == 1 || (has_fp8_lines_or_tiles(call.second) && is_writable(call.second)));
}

void cast_fp8_lines(const CastCall& call, const Target& target) {
  const Source& source = call.source;
  // A gather reads each row many times, and one column of tiles is little enough to stay in the L2 cache.
  const TileOrder order(source.rows, source.columns, static_cast<bool>(source.gather));
  const LaunchShape shape{order.tiles(), kThreads};
  if (!source.quantized) {
    launch<bfloat16_lines_kernel>(target, shape, call, order);
  } else if (!call.first.transposed) {
    launch<e4m3_channels_kernel>(target, shape, call, order);
  } else if (has_fp8_blocks(call.first)) {
    launch<e4m3_columns_kernel<false>>(target, shape, call, order);
  } else {
    launch<e4m3_columns_kernel<true>>(target, shape, call, order);
  }
}

}  // namespace warpsmith::quant
