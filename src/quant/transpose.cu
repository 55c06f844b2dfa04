// A block moves a tile of squares through shared memory, so that it both reads and writes long runs. Where the
// layouts allow, each row of a square is a packet, and a thread transposes the square in its registers. Otherwise a
// square is one element. Matrices too thin to fill a tile get a thread for each element.

#include <cuda/std/array>

#include "device/cache_hints.cuh"
#include "device/for_each.cuh"
#include "device/frame.hpp"
#include "quant/transpose.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;
constexpr Index kThinnestTiled = 16;

/// `Unit` is a row of a square: uint4, or Bits itself.
template <class Bits, class Unit>
struct Tiling {
  static constexpr int kLanes = std::is_same_v<Unit, Bits> ? 1 : kLanesOf<Bits>;
  /// Squares along a tile's side. For packets that gives runs of 256 bytes; an H100 is up to 4% slower on 128.
  static constexpr int kSquares = kLanes > 1 ? 16 : 64;
  static constexpr int kSide = kSquares * kLanes;
  /// Rows of squares that the block's threads cover at once.
  static constexpr int kSweep = kThreads / kSquares;
  static constexpr int kTurns = kSquares / kSweep;

  using Square = cuda::std::array<Unit, kLanes>;
  /// [row of the transposed square][column of squares][row of squares], padded against bank conflicts.
  using Staged = cuda::std::array<cuda::std::array<cuda::std::array<Unit, kSquares + 1>, kSquares>, kLanes>;
};

/// Word `index` of a column of a square of packets.
template <class Bits>
__device__ __forceinline__ unsigned column_word(const typename Tiling<Bits, uint4>::Square& square, int column,
                                                int index) {
  const auto word = [&](int row, int place) {
    return cuda::std::array<unsigned, 4>{square[row].x, square[row].y, square[row].z, square[row].w}[place];
  };
  const auto halves = [&](unsigned low, unsigned high) {
    return __byte_perm(low, high, column % 2 == 0 ? 0x5410 : 0x7632);
  };
  if constexpr (sizeof(Bits) == 8) {
    return word(index / 2, (2 * column) + (index % 2));
  } else if constexpr (sizeof(Bits) == 4) {
    return word(index, column);
  } else if constexpr (sizeof(Bits) == 2) {
    return halves(word(2 * index, column / 2), word((2 * index) + 1, column / 2));
  } else {
    // Two rows' bytes in turn. A pair of columns shares this step.
    const auto interleaved = [&](int row) {
      return __byte_perm(word(row, column / 4), word(row + 1, column / 4), column % 4 < 2 ? 0x5140 : 0x7362);
    };
    return halves(interleaved(4 * index), interleaved((4 * index) + 2));
  }
}

template <class Bits, class Unit>
__device__ __forceinline__ Unit column_of(const typename Tiling<Bits, Unit>::Square& square, int column) {
  if constexpr (std::is_same_v<Unit, Bits>) {
    return square[0];
  } else {
    return {column_word<Bits>(square, column, 0), column_word<Bits>(square, column, 1),
            column_word<Bits>(square, column, 2), column_word<Bits>(square, column, 3)};
  }
}

/// Calls `visit(turn, lane, unit)` for this thread's units of the tile at a corner that lie in the matrix.
template <class Bits, class Unit, class Visit>
__device__ __forceinline__ void for_own_units(const MatrixBatch& matrices, Index batch, Index corner_row,
                                              Index corner_column, const Visit& visit) {
  using Tile = Tiling<Bits, Unit>;
  const Matrix& matrix = matrices.first;
  const Index row = corner_row + (threadIdx.x / Tile::kSquares * Tile::kLanes);
  const Index column = corner_column + (threadIdx.x % Tile::kSquares * Tile::kLanes);
  const int rows_left = column < matrix.columns ? static_cast<int>(min(matrix.rows - row, Index{Tile::kSide})) : 0;
  Bits* square = &matrices.at<Bits>(batch, row, column);
#pragma unroll
  for (int turn = 0; turn < Tile::kTurns; ++turn, square += Tile::kSweep * Tile::kLanes * matrix.row_stride) {
    if (turn * Tile::kSweep * Tile::kLanes >= rows_left) continue;
#pragma unroll
    for (int lane = 0; lane < Tile::kLanes; ++lane) {
      visit(turn, lane, reinterpret_cast<Unit*>(square + (lane * matrix.row_stride)));
    }
  }
}

template <class Bits, class Unit>
__global__ void __launch_bounds__(kThreads, 2)
    transpose_kernel(const __grid_constant__ TransposeCall call, const unsigned down, const unsigned across) {
  using Tile = Tiling<Bits, Unit>;
  extern __shared__ uint4 shared[];  // NOLINT(modernize-avoid-c-arrays)
  auto& staged = *reinterpret_cast<Tile::Staged*>(shared);
  const Index batch = blockIdx.x / across / down;
  const Index top = Index{blockIdx.x / across % down} * Tile::kSide;
  const Index left = Index{blockIdx.x % across} * Tile::kSide;
  const unsigned own_row = threadIdx.x / Tile::kSquares;
  const unsigned own_column = threadIdx.x % Tile::kSquares;

  cuda::std::array<typename Tile::Square, Tile::kTurns> squares{};
  for_own_units<Bits, Unit>(call.x, batch, top, left,
                            [&](int turn, int lane, const Unit* unit) { squares[turn][lane] = *unit; });
#pragma unroll
  for (int turn = 0; turn < Tile::kTurns; ++turn) {
#pragma unroll
    for (int lane = 0; lane < Tile::kLanes; ++lane) {
      staged[lane][own_column][own_row + (turn * Tile::kSweep)] = column_of<Bits, Unit>(squares[turn], lane);
    }
  }
  __syncthreads();
  for_own_units<Bits, Unit>(call.y, batch, left, top, [&](int turn, int lane, Unit* unit) {
    store_streaming(unit, staged[lane][own_row + (turn * Tile::kSweep)][own_column]);
  });
}

template <class Bits, class Unit>
void launch_tiles(const TransposeCall& call, const Target& target) {
  using Tile = Tiling<Bits, Unit>;
  const Index down = ceil_div(call.x.first.rows, Tile::kSide);
  const Index across = ceil_div(call.x.first.columns, Tile::kSide);
  launch<transpose_kernel<Bits, Unit>>(target,
                                       {call.batches * down * across, kThreads, sizeof(typename Tile::Staged)},
                                       call, static_cast<unsigned>(down), static_cast<unsigned>(across));
}

/// Neighbouring threads run along the shorter side, so that a warp touches few lines of either matrix.
template <class Bits>
struct MoveElement {
  TransposeCall call;

  __device__ __forceinline__ void operator()(Index index) const {
    const bool tall = call.x.first.rows > call.x.first.columns;
    const Index shorter = tall ? call.x.first.columns : call.x.first.rows;
    const Index batch = index / call.x.first.size();
    const Index along = index % call.x.first.size() / shorter;
    const Index i = tall ? along : index % shorter;
    const Index j = tall ? index % shorter : along;
    call.y.at<Bits>(batch, j, i) = call.x.at<Bits>(batch, i, j);
  }
};

void forward(const TransposeCall& call, const Target& target) {
  with_bits_type(size_of(call.x.first.dtype), [&]<class Bits>(Bits) {
    if (std::min(call.x.first.rows, call.x.first.columns) < kThinnestTiled) {
      launch_for_each(target, call.batches * call.x.first.size(), MoveElement<Bits>{call});
    } else if (call.x.splits_into(kPacketBytes) && call.y.splits_into(kPacketBytes)) {
      launch_tiles<Bits, uint4>(call, target);
    } else {
      launch_tiles<Bits, Bits>(call, target);
    }
  });
}

}  // namespace

const TransposeKernels kTransposeCuda{forward};

}  // namespace warpsmith
