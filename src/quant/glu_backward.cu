// A block of threads takes 128 x 128 values of y. Each warp leaves eight rows of the three results in shared
// memory and writes those rows, and after one barrier it casts eight columns.

#include "device/for_each.cuh"
#include "quant/glu_backward.hpp"
#include "quant/line_tile.cuh"

namespace warpsmith::quant {
namespace {

using Tile = LineTile<BFloat16>;
using Chunk = Packet<BFloat16, kLanesOf<BFloat16>>;

constexpr int kThreads = kLineLength * LineShare::kLanes;
constexpr int kChunkValues = kLanesOf<BFloat16>;
constexpr int kParts = LineShare::kValues / kChunkValues;

struct Tiles {
  Tile grad_gate;
  Tile grad_up;
  Tile y;  ///< Holds grad_y at first.
};

// A thread's share of a block of the preactivation. Past the last row it is zeros.
template <bool Regular>
class CodedShare {
 public:
  __device__ __forceinline__ CodedShare(const Encoded& x, bool live, unsigned row, unsigned column) {
    if (!live) return;
#pragma unroll
    for (int run = 0; run < LineShare::kRuns; ++run) {
      if constexpr (Regular) {
        const uint4 codes = regular_run(x, row, column, run);
        runs_[run] = {codes.x, codes.y, codes.z, codes.w};
      } else {
        const unsigned step = column + LineShare::step() + (run * LineShare::kRunsApart);
        runs_[run] = run_bytes<kRun>(E4M3Codec{}, x, row, step).load();
      }
    }
    scale_ = scale_at(x, row, column);
  }

  [[nodiscard]] __device__ __forceinline__ Floats<kChunkValues> values(int part) const {
    const Words<kRun / 4>& run = runs_[part / 2];
    const int word = part % 2 * 2;
    Floats<kChunkValues> values = E4M3Codec::decode<kChunkValues>({run[word], run[word + 1]});
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, scale_);  // Never fused with the addition of up_offset.
    return values;
  }

 private:
  array<Words<kRun / 4>, LineShare::kRuns> runs_{};
  float scale_ = 0.0F;
};

template <bool Regular>
__device__ __forceinline__ void stage_grad_y(const Matrix& grad_y, const TilePlace& place, unsigned first,
                                             const Tile& tile) {
  const auto rows = static_cast<unsigned>(grad_y.rows);
  if constexpr (Regular) {
    const unsigned row = place.row + first + (threadIdx.x % LineShare::kWarpLines);
    tile.copy_rows<LineShare::kWarpLines>(first, static_cast<const BFloat16*>(grad_y.data) + place.column,
                                          grad_y.row_stride, row < rows ? static_cast<int>(row) : -1);
  } else {
    const unsigned row = place.row + first + LineShare::line();
    const BFloat16* start = &grad_y.at<BFloat16>(row, 0);
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      const unsigned column = place.column + LineShare::step() + Tile::part_step(part);
      const Chunk chunk = row < rows ? Chunk::gather(start, grad_y.column_stride, {column, 0}) : Chunk{};
      tile.share_chunk(first, part) = chunk.chunks[0];
    }
  }
}

template <GluForm Form, bool Regular>
__device__ __forceinline__ void fill_rows(const GluBackwardCall& call, const TilePlace& place, unsigned first,
                                          const Tiles& tiles) {
  const unsigned row = place.row + first + LineShare::line();
  const bool live = row < static_cast<unsigned>(call.grad_y.rows);
  const float scale = call.row_scale && live ? call.row_scale.at<float>(row) : 1.0F;
  stage_grad_y<Regular>(call.grad_y, place, first, tiles.y);
  const CodedShare<Regular> gates(call.preactivation, live, row, place.column);
  const CodedShare<Regular> ups(call.preactivation, live, row,
                                static_cast<unsigned>(call.grad_y.columns) + place.column);
  Tile::finish_copies();

  float dot = 0.0F;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    Floats<kChunkValues> gate = gates.values(part);
    Floats<kChunkValues> up = ups.values(part);
    Floats<kChunkValues> y = Chunk{{tiles.y.share_chunk(first, part)}}.floats();
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      const GluElement<Form> element(gate[i], up[i], call.glu);
      const float grad_y = y[i];
      dot += grad_y * element.y();
      gate[i] = element.grad_gate(scale * grad_y);
      up[i] = element.grad_up(scale * grad_y);
      y[i] = scale * element.y();
    }
    tiles.grad_gate.share_chunk(first, part) = Chunk::rounded(gate).chunks[0];
    tiles.grad_up.share_chunk(first, part) = Chunk::rounded(up).chunks[0];
    tiles.y.share_chunk(first, part) = Chunk::rounded(y).chunks[0];
  }
  dot = LaneGroup<LineShare::kLanes>{}.sum(dot);
  if (call.row_dots && live && LineShare::leads()) call.row_dots.at<float>(row, place.column / kLineLength) = dot;
}

// The warp writes its eight rows of a tile as they are, if `out` is there.
template <bool Regular>
__device__ __forceinline__ void store_rows(const Tile& tile, const TilePlace& place, unsigned first,
                                           const Matrix& out) {
  if (!out) return;
  constexpr unsigned kRowsAtOnce = kWarpSize / Tile::kRowChunks;
  const unsigned index = threadIdx.x % Tile::kRowChunks;
#pragma unroll
  for (unsigned i = 0; i < LineShare::kWarpLines; i += kRowsAtOnce) {
    const unsigned row = first + i + (threadIdx.x % kWarpSize / Tile::kRowChunks);
    if (place.row + row >= static_cast<unsigned>(out.rows)) return;
    BFloat16* const to = &out.at<BFloat16>(place.row + row, place.column + (index * kChunkValues));
    if constexpr (Regular) {
      *reinterpret_cast<uint4*>(to) = tile.chunk(row, index);
    } else {
      memcpy(to, &tile.chunk(row, index), kPacketBytes);
    }
  }
}

template <GluForm Form, bool Regular>
__global__ void __launch_bounds__(kThreads, 2)
    glu_backward_kernel(const __grid_constant__ GluBackwardCall call, const TileOrder order) {
  extern __shared__ uint4 memory[];  // NOLINT(modernize-avoid-c-arrays)
  const Tiles tiles{Tile(memory), Tile(memory + Tile::kChunks), Tile(memory + (Index{2} * Tile::kChunks))};
  const TilePlace place = order.place(blockIdx.x);
  const TilePlace up_place{place.row, static_cast<unsigned>(call.grad_y.columns) + place.column};
  const unsigned first = threadIdx.x / kWarpSize * LineShare::kWarpLines;
  fill_rows<Form, Regular>(call, place, first, tiles);
  __syncwarp();  // A lane stores what others have left in the tiles.
  store_rows<Regular>(tiles.grad_gate, place, first, call.grad_floats);
  store_rows<Regular>(tiles.grad_up, up_place, first, call.grad_floats);
  store_rows<Regular>(tiles.y, place, first, call.scaled_y_floats);
  cast_lines<Regular>(tiles.grad_gate, place, first, call.grad_rowwise, false);
  cast_lines<Regular>(tiles.grad_up, up_place, first, call.grad_rowwise, false);
  const int y_shift = call.scaled_y.block.line_shift;
  const unsigned y_amax = tile_amax(y_shift > 0 ? amax_of<false>(tiles.y.row_share(first)) : 0);
  if (call.grad_columnwise.data != nullptr) {
    cast_lines<Regular>(tiles.grad_gate, place, first, call.grad_columnwise, true);
    cast_lines<Regular>(tiles.grad_up, up_place, first, call.grad_columnwise, true);
  }
  if (call.scaled_y.data != nullptr)
    cast_lines<Regular>(tiles.y, place, first, call.scaled_y, true, y_shift, y_amax);
}

void backward(const GluBackwardCall& call, const Target& target) {
  for (const Encoded* out : {&call.grad_rowwise, &call.grad_columnwise, &call.scaled_y}) {
    if (out->data != nullptr) launch_pass(Clearing(*out), target);
  }
  const TileOrder order(call.grad_y.rows, call.grad_y.columns);
  const LaunchShape shape{order.tiles(), kThreads, 3 * Tile::kChunks * kPacketBytes};
  const auto has_packets = [](const Matrix* m) { return !*m || m->splits_into(kPacketBytes); };
  const bool regular =
      std::ranges::all_of(std::array{&call.grad_y, &call.grad_floats, &call.scaled_y_floats}, has_packets) &&
      fits_32_bits(call.grad_y.row_stride) &&
      std::ranges::all_of(
          std::array{&call.preactivation, &call.grad_rowwise, &call.grad_columnwise, &call.scaled_y},
          [](const Encoded* e) { return e->data == nullptr || (e->regular && fits_32_bits(e->pitch)); });
  const GluForm form = glu_form(call.glu);
  if (!regular || form == GluForm::kErf) {
    launch<glu_backward_kernel<GluForm::kAny, false>>(target, shape, call, order);
  } else if (form == GluForm::kClamped) {
    launch<glu_backward_kernel<GluForm::kClamped, true>>(target, shape, call, order);
  } else if (form == GluForm::kSigmoid) {
    launch<glu_backward_kernel<GluForm::kSigmoid, true>>(target, shape, call, order);
  } else {
    launch<glu_backward_kernel<GluForm::kPlain, true>>(target, shape, call, order);
  }
}

}  // namespace

const GluBackwardKernels kGluBackwardCuda{backward};

}  // namespace warpsmith::quant
