#pragma once

// Readies `a` for the kernel of few rows: gathered, decoded, padded to whole stages, and with its columns in the
// order in which the weights' codes come out of their words.

#include "device/overlap.cuh"
#include "device/packet.cuh"
#include "gemm/scaled/few_rows.hpp"
#include "quant/decode_run.hpp"

namespace warpsmith::scaled::few {

/// The codes that are decoded together, into four words of which number j has codes j and j + 4.
inline constexpr int kChunk = 8;
/// The 16-byte pieces in a stage of a line of the weights.
inline constexpr int kPieces = kStageBytes / 16;

struct Packing {
  uint4* to;  ///< [stages, rows, a stage's chunks].
  int stages;
  int piece_shift;  ///< 16 bytes of the weights' codes meet 2^piece_shift chunks.
  int* arrivals;    ///< kWantedParts counters, which are cleared on the way.
  GemmCall call;
  quant::Encoded codes;  ///< Of `a`, unless that is floats.

  [[nodiscard]] Index count() const {
    return std::max<Index>((Index{stages} * call.groups.rows * kPieces) << piece_shift, kWantedParts);
  }

  __device__ __forceinline__ void operator()(Index index) const {
    release_next_kernel();
    if (index < kWantedParts) arrivals[index] = 0;
    const int stage_chunks = kPieces << piece_shift;
    const Index run = (index >> piece_shift) / kPieces;
    const auto stage = static_cast<int>(run / call.groups.rows);
    if (stage >= stages) return;
    const int chunk = (stage * stage_chunks) + (static_cast<int>(index) & (stage_chunks - 1));
    const auto row = static_cast<int>(run - (Index{stage} * call.groups.rows));
    const Floats<kChunk> x = values(call.source_row(row), chunk * kChunk);
    // Four neighbouring lanes have a piece of codes each, and the same word of the same chunk of all four makes a
    // row of a tensor core's 8 x 8 matrix.
    const int within = chunk & ((4 << piece_shift) - 1);
    auto* const words =
        reinterpret_cast<std::uint32_t*>(to + (index - within) + (Index{4} * (within & ((1 << piece_shift) - 1))));
#pragma unroll
    for (int j = 0; j < 4; ++j) words[(4 * j) + (within >> piece_shift)] = pack<BFloat16>(x[j], x[j + 4]);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Floats<kChunk> values(int row, int column) const {
    if (row < 0 || column >= call.a.columns) return {};
    if (codes.data != nullptr) return quant::CodedRun<kChunk>::load(codes, row, column).values(codes, row, column);
    const auto* first = call.a.at<const BFloat16>(row, 0);
    const RowReader<BFloat16, kChunk> reader{first, call.a.column_stride,
                                             call.a.column_stride == 1 && is_packet_aligned(first), false};
    return reader.load({column, 0}).floats();
  }
};

}  // namespace warpsmith::scaled::few
