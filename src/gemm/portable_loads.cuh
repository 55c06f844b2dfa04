#pragma once

// How the portable kernel brings a tile's operands into shared memory, and from there into registers.

#include <cuda_pipeline_primitives.h>

#include "device/warp.cuh"
#include "gemm/operand_runs.hpp"

namespace warpsmith::portable {

inline constexpr int kThreads = 256;
inline constexpr int kSide = 128;

/// One step of an operand in shared memory: kSide by kDepth elements, contiguous along the depth or across it.
template <class T, bool AlongDepth>
struct Staged {
  static constexpr int kPiece = 16 / sizeof(T);
  static constexpr int kDepth = 4 * kPiece;
  static constexpr int kLength = AlongDepth ? kDepth : kSide;
  static constexpr int kPitch = kLength + kPiece;

  static constexpr int kPasses = kSide * kDepth / kPiece / kThreads;

  T* data;

  [[nodiscard]] __device__ __forceinline__ T* at(int side, int k) const {
    return data + (AlongDepth ? (side * kPitch) + k : (k * kPitch) + side);
  }

  /// Calls `body(pass, side, k)` for each piece that this thread copies.
  template <class Body>
  __device__ __forceinline__ static void for_own_pieces(const Body& body) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned index = ((pass * kThreads) + threadIdx.x) * kPiece;
      const auto line = static_cast<int>(index / kLength);
      const auto along = static_cast<int>(index % kLength);
      body(pass, AlongDepth ? line : along, AlongDepth ? along : line);
    }
  }

  __device__ __forceinline__ static bool is_whole(const Run<T>& run) {
    return run.count >= kPiece && run.stride == 1 && reinterpret_cast<std::uintptr_t>(run.data) % 16 == 0;
  }

  /// A whole piece, or zeros.
  __device__ __forceinline__ void copy(int side, int k, const T* from, bool is_present) const {
    if (is_present) {
      __pipeline_memcpy_async(at(side, k), from, 16);
    } else {
      *reinterpret_cast<uint4*>(at(side, k)) = {};
    }
  }

  /// `run_at(side, k)` is the run that starts there.
  template <class RunAt>
  __device__ __forceinline__ void fill(const RunAt& run_at) const {
    for_own_pieces([&](int /*pass*/, int side, int k) {
      const Run<T> run = run_at(side, k);
      if (run.count <= 0 || is_whole(run)) return copy(side, k, run.data, run.count > 0);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) at(side, k)[i] = i < run.count ? run.data[i * run.stride] : T{};
    });
  }

  /// The 16 x 16 elements from (side, k) on: as mma's first operand, or as two of its second operands.
  template <bool IsFirst>
  [[nodiscard]] __device__ __forceinline__ Words<4> fragment(int side, int k) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned down = (IsFirst ? lane & 8U : lane / 16 * 8) + (AlongDepth ? lane % 8 : 0);
    const unsigned along = (IsFirst ? lane / 16 * 8 : lane & 8U) + (AlongDepth ? 0 : lane % 8);
    const T* const line = at(side + static_cast<int>(down), k + static_cast<int>(along));
    const auto address = static_cast<unsigned>(__cvta_generic_to_shared(line));
    Words<4> words;
    if constexpr (AlongDepth) {  // NOLINT(bugprone-branch-clone)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address)
                   : "memory");
    }
    return words;
  }
};

/// Where a thread's pieces of a tile's first step are. If all are whole or absent, later steps need no tests.
template <class T, bool AlongDepth>
class Feed {
 public:
  using Stage = Staged<T, AlongDepth>;

  template <class RunAt>
  __device__ __forceinline__ Feed(const RunAt& run_at, Index depth_stride)
      : is_regular_(AlongDepth || depth_stride % Stage::kPiece == 0), depth_stride_(AlongDepth ? 1 : depth_stride) {
    Stage::for_own_pieces([&](int pass, int side, int k) {
      const Run<T> run = run_at(side, k);
      is_regular_ &= run.count <= 0 || Stage::is_whole(run);
      first_[pass] = run.count > 0 ? run.data : nullptr;
    });
  }

  [[nodiscard]] __device__ __forceinline__ bool is_regular() const { return is_regular_; }

  /// `depth_of(pass)` is how far a piece lies from its first along the depth, or negative for zeros.
  template <class DepthOf>
  __device__ __forceinline__ void fill(Stage stage, const DepthOf& depth_of) const {
    Stage::for_own_pieces([&](int pass, int side, int k) {
      const int depth = depth_of(pass);
      stage.copy(side, k, first_[pass] + (depth * depth_stride_), first_[pass] != nullptr && depth >= 0);
    });
  }

 private:
  bool is_regular_;
  Index depth_stride_;
  array<const T*, Stage::kPasses> first_;
};

/// Fills the stages of one tile, in order. Unless `Segmented`, the call has no parts and no tail.
template <class T, bool AlongA, bool AlongB, bool Segmented>
class TileLoader {
 public:
  using A = Staged<T, AlongA>;
  using B = Staged<T, AlongB>;
  static constexpr bool kSumsRows = !AlongA;

  __device__ __forceinline__ TileLoader(const GemmCall& call, const Tile& tile)
      : call_(call),
        tile_(tile),
        a_([&](int m, int k) { return first_of_a(m, k); }, call.a.row_stride),
        b_([&](int n, int k) { return run_of_b<T, Segmented>(call, tile, k, n, AlongB); }, call.b.row_stride) {
    const bool strides_vary = Segmented && call.parts.count > 0 && (call.parts.along_k || !AlongB);
    if (a_.is_regular() && b_.is_regular() && !strides_vary) {
      regular_steps_ = lesser(tile.depth, kSumsRows ? tile.depth : call.a.columns) / A::kDepth;
    }
    find_rows(0);
  }

  __device__ __forceinline__ void fill(int step, A a, B b) {
    const int k0 = step * A::kDepth;
    if (step < regular_steps_) {
      a_.fill(a, [&](int pass) { return kSumsRows ? existing(rows_[pass]) : k0; });
      b_.fill(b, [&](int /*pass*/) { return k0; });
      find_rows(step + 1);
    } else {
      a.fill([&](int m, int k) { return run_of_a<T, Segmented>(call_, tile_, m, k0 + k); });
      b.fill([&](int n, int k) { return run_of_b<T, Segmented>(call_, tile_, k0 + k, n, AlongB); });
    }
  }

 private:
  /// In a weight gradient it is in row 0, since each step finds its own rows.
  [[nodiscard]] __device__ __forceinline__ Run<T> first_of_a(int m, int k) const {
    if (!kSumsRows) return run_of_a<T, Segmented>(call_, tile_, m, k);
    return {call_.a.at<const T>(0, tile_.row + m), call_.a.column_stride, call_.a.columns - tile_.row - m};
  }

  [[nodiscard]] __device__ __forceinline__ int existing(int row) const { return row < call_.a.rows ? row : -1; }

  /// A step before they are needed, so that no copy waits for a gather.
  __device__ __forceinline__ void find_rows(int step) {
    if (!kSumsRows || step >= regular_steps_) return;
    A::for_own_pieces([&](int pass, int /*m*/, int k) {
      const int row = tile_.start + (step * A::kDepth) + k;
      rows_[pass] = call_.gather ? call_.gather.at<std::int32_t>(row) : row;
    });
  }

  const GemmCall& call_;
  const Tile& tile_;
  Feed<T, AlongA> a_;
  Feed<T, AlongB> b_;
  int regular_steps_ = 0;  ///< Whole steps of the operands proper, whose pieces need no tests.
  array<int, A::kPasses> rows_{};
};

}  // namespace warpsmith::portable
