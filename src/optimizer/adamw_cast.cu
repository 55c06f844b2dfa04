// A block of threads updates 128 x 128 values of a weight, which have one scale. It keeps them in shared memory
// until their amax is known, and then writes the same codes by rows and by columns.

#include "optimizer/batch.cuh"
#include "quant/line_tile.cuh"

namespace warpsmith::optimizer {
namespace {

using quant::kLineLength;
using quant::LineShare;
using CodeTile = quant::LineTile<std::uint8_t>;

constexpr int kLanes = 8;
constexpr unsigned kAcross = kLineLength / kLanes;
constexpr unsigned kDown = kThreads / kAcross;
constexpr int kThreadRows = kLineLength / kDown;

// The lines of a cast, which are the weight's rows or its columns.
struct Lines {
  std::uint8_t* codes;
  float* scales;
  Index pitch;
  Index line_stride;  // Of the scales, as is the next.
  Index step_stride;

  static Lines of(const quant::Encoded& e) {
    return {e.data, static_cast<float*>(e.scales), e.pitch, e.grid.rows.stride, e.grid.columns.stride};
  }

  [[nodiscard]] __device__ __forceinline__ std::uint8_t* at(Index line, Index step) const {
    return codes + (line * pitch) + step;
  }

  __device__ __forceinline__ void set_scale(Index line, Index step, float scale) const {
    scales[(line / kLineLength * line_stride) + (step / kLineLength * step_stride)] = scale;
  }
};

template <class T, class Moment>
struct TiledTensor {
  using Dense = DenseTensor<T, Moment, kLanes>;
  using Many = Batch<AdamWSettings, TiledTensor, 64>;

  struct Memory {
    array<uint4, CodeTile::kChunks> codes;
    array<array<Packet<T, kLanes>, kThreads>, kThreadRows> values;
  };

  Dense dense;
  Index columns;
  BFloat16* copy;
  Lines rowwise;
  Lines columnwise;
  Scaling scaling;

  static TiledTensor of(const AdamWCastOperands* x) {
    return {Dense::of(*x),         x->parameter.width,       x->copy,
            Lines::of(x->rowwise), Lines::of(x->columnwise), x->rowwise.scaling};
  }
  static Index blocks(const AdamWOperands* x) { return x->size() / kLineLength / kLineLength; }
};

// Each pair of bytes that a thread loads is from two columns.
__device__ __forceinline__ void store_columns(const CodeTile& tile, const Lines& out, Index row, Index column) {
  static_assert(CodeTile::kRowChunks * kWarpSize == kThreads);
#pragma unroll
  for (int run = 0; run < LineShare::kRuns; ++run) {
    const uint4 upper = tile.column_chunk(warp_index(), 2 * run);
    const uint4 lower = tile.column_chunk(warp_index(), (2 * run) + 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned bytes = i == 0 ? 0x6420 : 0x7531;
      const unsigned line = (warp_index() * kPacketBytes) + (2 * LineShare::line()) + i;
      const unsigned step = LineShare::step() + (run * LineShare::kRunsApart);
      *reinterpret_cast<uint4*>(out.at(column + line, row + step)) = {
          __byte_perm(upper.x, upper.y, bytes), __byte_perm(upper.z, upper.w, bytes),
          __byte_perm(lower.x, lower.y, bytes), __byte_perm(lower.z, lower.w, bytes)};
    }
  }
}

template <class T, class Moment>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2)
    adamw_cast_kernel(const __grid_constant__ typename TiledTensor<T, Moment>::Many batch) {
  using Tensor = TiledTensor<T, Moment>;
  constexpr int kInFlight = 2;
  extern __shared__ uint4 shared[];  // NOLINT(modernize-avoid-c-arrays)
  auto& memory = *reinterpret_cast<Tensor::Memory*>(shared);
  const int index = batch.tensor_of(blockIdx.x);
  const Tensor& x = batch.tensors[index];
  const unsigned tile = blockIdx.x - batch.first_blocks[index];
  const auto across = static_cast<unsigned>(x.columns / kLineLength);
  const Index row = Index{tile / across} * kLineLength;
  const Index column = Index{tile % across} * kLineLength;
  const unsigned own_row = threadIdx.x / kAcross;
  const unsigned own_column = threadIdx.x % kAcross * kLanes;

  const AdamWStep<T, Moment> step(batch.settings, *x.dense.step, x.dense.key);
  float amax = 0;
#pragma unroll 1
  for (int first = 0; first < kThreadRows; first += kInFlight) {
    array<typename Tensor::Dense::Loaded, kInFlight> packets;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned line = own_row + ((first + i) * kDown);
      packets[i] = x.dense.load({((row + line) * x.columns) + column + own_column, 0});
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Floats<kLanes> values = x.dense.update(step, packets[i]);
      if (sizeof(T) == 4 && x.copy != nullptr) store(x.copy, packets[i].slice, values);
      // A float16 result may have overflowed as it was stored.
      const auto stored = Packet<T, kLanes>::rounded(values);
      memory.values[first + i][threadIdx.x] = stored;
      amax = fmaxf(amax, float_of(quant::amax_of<false>(stored)));
    }
  }
  if (x.rowwise.codes == nullptr) return;

  const BlockScale scale = quant::e4m3_scale(x.scaling, quant::tile_amax(bits_of(amax)));
  if (threadIdx.x == 0) {
    x.rowwise.set_scale(row, column, float_of(scale.stored));
    x.columnwise.set_scale(column, row, float_of(scale.stored));
  }
  const CodeTile codes(memory.codes.data());
#pragma unroll 2
  for (int i = 0; i < kThreadRows; ++i) {
    const unsigned line = own_row + (i * kDown);
    const auto words = quant::E4M3Codec::encode<kLanes>(
        quant::times<kLanes>(memory.values[i][threadIdx.x].floats(), scale.multiplier));
    const uint2 run{words[0], words[1]};
    *reinterpret_cast<uint2*>(x.rowwise.at(row + line, column + own_column)) = run;
    reinterpret_cast<uint2*>(&codes.chunk(line, own_column / kPacketBytes))[threadIdx.x % 2] = run;
  }
  __syncthreads();
  store_columns(codes, x.columnwise, row, column);
}

}  // namespace

void update_and_cast(const AdamWCall& call, const Target& target) {
  for_each_kind(call.cast_tensors,
                [&]<class T, class Moment>(T, Moment, std::span<const AdamWCastOperands*> alike) {
                  using Tensor = TiledTensor<T, Moment>;
                  Tensor::Many::template run<adamw_cast_kernel<T, Moment>>(call.settings, alike, target,
                                                                           sizeof(typename Tensor::Memory));
                });
}

}  // namespace warpsmith::optimizer
