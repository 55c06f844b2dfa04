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
  __shared__ array<unsigned, kWarps> band_amaxes;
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
    amax = __reduce_max_sync(kWholeWarp, amax);
  }
  if (lane_index() == 0) band_amaxes[warp_index()] = amax;
  __syncthreads();
  for (const unsigned band_amax : band_amaxes) amax = max(amax, band_amax);

  const auto cast = [&](const Encoded& out) {
#pragma unroll 1
    for (unsigned first = band; first < band + kWarpSize; first += LineShare::kWarpLines) {
      cast_lines<true>(tile, place, first, out, out.transposed, out.block.line_shift, amax);
    }
  };
  cast(call.first);
  if (call.outputs == 2) cast(call.second);
}

// The tile holds codes, so a thread gets two columns at once.
__global__ void __launch_bounds__(kThreads, 5)
    e4m3_columns_kernel(const __grid_constant__ CastCall call, const TileOrder order) {
  using Tile = LineTile<std::uint8_t>;
  __shared__ array<uint4, Tile::kChunks> memory;
  // The spare floats put the runs in other banks.
  __shared__ alignas(kPacketBytes) array<Floats<kRun + 4>, kLineLength / kRun> row_scales;
  if (call.skip.raised()) return;
  const Tile tile(memory.data());
  const TilePlace place = order.place(blockIdx.x);
  const Encoded& x = call.source.codes;
  const int row = row_to_copy(call.source, place.row + threadIdx.x);
  tile.copy_rows<kWarpSize>(warp_index() * kWarpSize, x.data + place.column, x.pitch, row);
  const float filler = row == kNans ? NAN : 0.0F;
  row_scales[threadIdx.x / kRun][threadIdx.x % kRun] = row < 0 ? filler : scale_at(x, row, place.column);
  Tile::finish_copies();
  __syncthreads();

#pragma unroll 1
  for (int index = warp_index(); index < Tile::kRowChunks; index += kWarps) {
    array<Floats<LineShare::kValues>, 2> columns;
    Floats<2> amaxes{};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 words = tile.column_chunk(index, part);
      const auto pairs = E4M3Codec::decode<16>({words.x, words.y, words.z, words.w});
      const float* run_scales = row_scales[(LineShare::step() / kRun) + (part / 2 * LineShare::kLanes)].data();
      const auto scales = Packet<float, 8>::load(run_scales + (Index{part % 2} * 8)).floats();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float value = columns[i % 2][(8 * part) + (i / 2)] = pairs[i] * scales[i / 2];
        amaxes[i % 2] = fmaxf(amaxes[i % 2], fabsf(value));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = (index * kPacketBytes) + (2 * LineShare::line()) + i;
      store_share<true>(call.first, place.column + column, place.row, columns[i], line_amax(bits_of(amaxes[i])));
    }
  }
}

bool is_written_by_lines(const Encoded& out) {
  return (has_fp8_blocks(out) || has_fp8_blocks(out, kWidestShift)) && scales_by_amax(out) && out.data != nullptr &&
         out.regular && fits_32_bits(out);
}

}  // namespace

bool casts_fp8_lines(const CastCall& call) {
  const Source& source = call.source;
  if (source.swiglu || call.given_scales || source.columns % kLineLength != 0 || !fits_32_bits(source.input_rows) ||
      !is_written_by_lines(call.first)) {
    return false;
  }
  if (source.quantized) {
    const Encoded& x = source.codes;
    return has_fp8_blocks(x) && x.regular && fits_32_bits(x) && !x.transposed && call.outputs == 1 &&
           call.first.transposed && has_fp8_blocks(call.first);
  }
  return source.floats.dtype == DType::kBFloat16 && source.aligned && fits_32_bits(source.floats.row_stride) &&
         (call.outputs == 1 || is_written_by_lines(call.second));
}

void cast_fp8_lines(const CastCall& call, const Target& target) {
  const Source& source = call.source;
  // A gather reads each row many times, and one column of tiles is little enough to stay in the L2 cache.
  const TileOrder order(source.rows, source.columns, static_cast<bool>(source.gather));
  if (source.quantized) {
    launch<e4m3_columns_kernel>(target, {order.tiles(), kThreads}, call, order);
  } else {
    launch<bfloat16_lines_kernel>(target, {order.tiles(), kThreads}, call, order);
  }
}

}  // namespace warpsmith::quant
