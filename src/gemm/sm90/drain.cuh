#pragma once

// Gets a warp's results out while it multiplies its next tile.
//
// When a tile ends, its sums are rounded into pieces. One waits in the warp's buffer and one in registers, so the
// accumulators are free at once. The epilogue then takes one short step after each stage of the next tile, while
// the tensor cores work. Warps never wait for each other here.

#include <concepts>

#include "gemm/sm90/sums.cuh"

namespace warpsmith::sm90 {

/// What every epilogue has, and the hooks that most leave empty.
struct EpilogueBase {
  static constexpr int kBufferBytes = kPieceBytes;
  static constexpr int kLeadSteps = 0;  ///< Steps that only fetch, numbered up to -1.

  const Arguments& arguments;
  char* buffer;

  /// Before the tile is multiplied, and while the one before still drains.
  __device__ __forceinline__ void preview(const Tile& /*tile*/) {}
  /// After it is multiplied.
  template <class Sums>
  __device__ __forceinline__ void adjust(Sums& /*sums*/, const Tile& /*tile*/) {}
  /// Starts a step's loads, which have a stage's multiplication to arrive in. Steps count through all pieces.
  struct Inputs {};
  __device__ __forceinline__ static Inputs fetch(const Tile& /*tile*/, int /*step*/) { return {}; }
  /// Before the block exits.
  __device__ __forceinline__ void close() {}
};

/// An epilogue that gets accumulators rounded to `Out`, a piece at a time. `write` puts a piece in the buffer once
/// that is free, and `kSteps` steps then get it out. A tile's row is the warp's first.
template <class E>
concept PieceEpilogue = std::derived_from<E, EpilogueBase> && (E::kSteps > 0) && (E::kBufferBytes >= kPieceBytes) &&
                        requires(const E epilogue, const Piece& piece, const Tile& tile, int index) {
                          typename E::Out;
                          epilogue.write(piece);
                          epilogue.step(tile, index, index, epilogue.fetch(tile, index));
                        };

/// An epilogue that needs both 16-bit pieces of a tile in registers at once.
template <class E>
concept TileEpilogue =
    std::derived_from<E, EpilogueBase> && (sizeof(typename E::Out) == 2) &&
    requires(const E epilogue, const Piece& piece, const Tile& tile) { epilogue.finish(piece, piece, tile); };

template <class Math, PieceEpilogue Epilogue>
class Drain {
 public:
  __device__ __forceinline__ Drain(const Arguments& arguments, char* buffer) : epilogue_{{{arguments, buffer}}} {}

  [[nodiscard]] __device__ __forceinline__ bool busy() const { return step_ < kEnd; }
  [[nodiscard]] __device__ __forceinline__ Epilogue& epilogue() { return epilogue_; }

  /// Before a tile is multiplied.
  __device__ __forceinline__ void preview(const Tile& tile) {
    if constexpr (kAddsResidual) prefetch_residual<Math::kColumns>(epilogue_.arguments.call, tile);
    epilogue_.preview(tile);
  }

  /// Only when not busy.
  __device__ __forceinline__ void accept(Math::Sums& sums, const Tile& tile) {
    const Arguments& arguments = epilogue_.arguments;
    if (tile.row >= tile.extent || tile.column >= arguments.schedule.columns) return;
    apply_alpha(arguments.call, sums, tile);
    if constexpr (!Math::kSumsRows) add_bias<typename Math::Element>(arguments.call, sums, tile);
    if constexpr (kAddsResidual) add_residual<typename Math::Element>(arguments.call, sums, tile);
    epilogue_.adjust(sums, tile);
    fill_dead_rows(sums, tile);
    tile_ = tile;
#pragma unroll
    for (int piece = 0; piece <= kFirstLate; ++piece) {
      epilogue_.write(make_piece<Out>(sums, piece));
      if (piece == kFirstLate) break;
      for (int step = 0; step < Epilogue::kSteps; ++step) epilogue_.step(tile_, piece, step, {});
    }
    if constexpr (kPieces > 1) held_ = make_piece<Out>(sums, kPieces - 1);
    step_ = (kFirstLate * Epilogue::kSteps) - Epilogue::kLeadSteps;
  }

  /// Whether a step is due at the next of a tile's `stages` stages, which spreads the steps evenly over them.
  __device__ __forceinline__ bool due(int stages, int& credit) const {
    credit += kEnd + Epilogue::kLeadSteps;
    if (credit < stages) return false;
    credit -= stages;
    return busy();
  }

  /// These two only when busy.
  [[nodiscard]] __device__ __forceinline__ Epilogue::Inputs fetch() const { return epilogue_.fetch(tile_, step_); }
  __device__ __forceinline__ void step(const Epilogue::Inputs& inputs) {
    if (Epilogue::kLeadSteps == 0 || step_ >= 0) {
      if (kPieces > 1 && step_ == kEnd - Epilogue::kSteps) epilogue_.write(held_);
      const auto step = static_cast<unsigned>(step_);
      epilogue_.step(tile_, step / Epilogue::kSteps, step % Epilogue::kSteps, inputs);
    }
    ++step_;
  }

 private:
  using Out = Epilogue::Out;
  static constexpr bool kAddsResidual = !Math::kSumsRows && sizeof(typename Math::Element) == 2;
  static constexpr int kPieces = Math::kColumns / kPieceColumns<Out>;
  static_assert(Math::kColumns % kPieceColumns<Out> == 0);
  static constexpr int kFirstLate = kPieces > 2 ? kPieces - 2 : 0;  ///< Earlier pieces leave before accept returns.
  static constexpr int kEnd = kPieces * Epilogue::kSteps;

  Epilogue epilogue_;
  Tile tile_;
  Piece held_{};
  int step_ = kEnd;
};

}  // namespace warpsmith::sm90
