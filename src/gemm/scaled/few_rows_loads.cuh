#pragma once

// How the kernel of few rows loads the stages of a part. What is past the end of the sums is zeros.

#include "gemm/scaled/few_rows_block.cuh"

namespace warpsmith::scaled::few {

template <class W>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Arguments& arguments, const Part& part, Block& block)
      : arguments_(arguments),
        block_(block),
        rows_(arguments.a + (Index{part.tile.start + part.tile.row} * kRowPieces) + index(0)),
        rows_left_(part.rows - (index(0) / kRowPieces)),
        first_step_(part.tile.group * arguments.group_steps) {
    const quant::Encoded& b = arguments.b;
    const array<GemmCall::Columns, 2> panels{arguments.call.source(part.tile.column),
                                             arguments.call.source(part.tile.column + kPanel)};
    // A column that does not exist takes the first one's line, and its sums are dropped.
    const auto line_of = [&](int n) -> unsigned {
      const auto [first, left] = n < kPanel ? panels[0] : panels[1];
      return (part.tile.group * arguments.group_lines) + (n % kPanel < left ? first + (n % kPanel) : 0);
    };
    const std::uint8_t* pieces = b.data + (16 * ((first_step_ / W::kPieceCodes) + (index(0) % kPieces)));
#pragma unroll
    for (int i = 0; i < kCodePasses; ++i)
      codes_[i] = pieces + (std::uint64_t{line_of(index(i) / kPieces)} * static_cast<unsigned>(b.pitch));
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i)
      scales_[i] = offset(b.grid.rows, line_of(index(i) / W::kQuads) >> b.block.line_shift);
  }

  __device__ __forceinline__ void copy_codes(int stage, int slot) const {
    const int piece = index(0) % kPieces;
    const int bytes = ((stage * kPieces) + piece) * W::kPieceCodes < depth() ? 16 : 0;
    const unsigned to = shared_address(&block_.code_piece(slot, index(0) / kPieces, piece));
#pragma unroll
    for (int i = 0; i < kCodePasses; ++i)
      copy_packet_async(to + (i * kThreads * 16), codes_[i] + static_cast<unsigned>(stage * kStageBytes), bytes);
  }

  __device__ __forceinline__ void copy_rows(int stage) const {
    const uint4* from = rows_ + (Index{stage} * kRowPieces * arguments_.call.groups.rows);
    const unsigned to = shared_address(&block_.row_piece(stage, index(0) / kRowPieces, index(0) % kRowPieces));
#pragma unroll
    for (int row = 0; row < kTileRows; row += kThreads / kRowPieces) {
      if (row < rows_left_) copy_packet_async(to + (row * 128), from + (Index{row} * kRowPieces), 16);
    }
  }

  /// Into registers, without waiting for them.
  __device__ __forceinline__ void fetch_scales(int stage) {
    if (index(0) >= kQuadsInAll) return;
    const auto* scales = static_cast<const std::uint8_t*>(arguments_.b.scales);
    const int block = ((stage * W::kQuads) + (index(0) % W::kQuads)) * 4;
    const int left = static_cast<int>((depth() + W::kBlock - 1U) / W::kBlock) - block;
    const auto along = [&](int j) {
      return offset(arguments_.b.grid.columns, (first_step_ / W::kBlock) + block + j);
    };
    fetched_ = {};
    if (arguments_.scales_in_words && left >= 4) {
      const unsigned first = along(0);
#pragma unroll
      for (int i = 0; i < kScalePasses; ++i)
        fetched_[i][0] = __ldg(reinterpret_cast<const std::uint32_t*>(scales + (scales_[i] + first)));
      return;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const unsigned byte = along(j);
#pragma unroll
      for (int i = 0; i < kScalePasses; ++i) {
        if (j < left) fetched_[i][j] = __ldg(scales + (scales_[i] + byte));
      }
    }
  }

  __device__ __forceinline__ void store_scales(int stage) const {
    if (index(0) >= kQuadsInAll) return;
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const Words<4>& bytes = fetched_[i];
      const std::uint32_t word = bytes[0] + (bytes[1] << 8U) + (bytes[2] << 16U) + (bytes[3] << 24U);
      Floats<4> values;
      if constexpr (W::kPowersOfTwo) {
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = to_float(Float8E8M0{static_cast<std::uint8_t>(word >> (8 * j))});
      } else {
        values = quant::times<4>(Float8Codec<Float8E4M3>::decode<4>({word}), W::kInScales);
      }
      block_.scales[stage & 1][index(i)] = {pack<BFloat16>(values[0], values[1]),
                                            pack<BFloat16>(values[2], values[3])};
    }
  }

 private:
  static constexpr int kRowPieces = kPieces * W::kPieceChunks;
  static constexpr int kCodePasses = kTileColumns * kPieces / kThreads;
  static constexpr int kQuadsInAll = kTileColumns * W::kQuads;
  static constexpr int kScalePasses = (kQuadsInAll + kThreads - 1) / kThreads;

  static __device__ __forceinline__ int index(int pass) {
    return (pass * kThreads) + static_cast<int>(threadIdx.x % kThreads);
  }

  static __device__ __forceinline__ unsigned offset(const GridAxis& axis, unsigned index) {
    return static_cast<unsigned>(axis.offset(index));
  }

  [[nodiscard]] __device__ __forceinline__ int depth() const { return arguments_.call.a.columns; }

  const Arguments& arguments_;
  Block& block_;
  const uint4* rows_;
  int rows_left_;
  unsigned first_step_;
  array<const std::uint8_t*, kCodePasses> codes_;
  array<unsigned, kScalePasses> scales_;
  array<Words<4>, kScalePasses> fetched_{};  ///< A word and zeros, or four bytes.
};

}  // namespace warpsmith::scaled::few
