#pragma once

#include <span>

#include "core/operands.hpp"

namespace warpsmith {

inline constexpr int kPacketBytes = 16;
inline constexpr int kWarpSize = 32;

/// Elements of T in one 16-byte access.
template <class T>
inline constexpr int kLanesOf = kPacketBytes / static_cast<int>(sizeof(T));

struct RowRange {
  Index first = 0;
  Index end = 0;

  [[nodiscard]] WS_HOST_DEVICE bool has(Index row) const { return row >= first && row < end; }
};

/// An input, with what the host has worked out about reading it in a frame.
struct FramedRows {
  Rows rows;
  bool aligned = false;  ///< Every packet of every row is contiguous and on a 16-byte boundary.
  /// The rows whose end packets can be read whole as well, since they stay inside the tensor.
  RowRange padded;
};

/// The rows that are padded in all of `inputs`, and a whole number of row strides from each one's start.
RowRange plain_rows(std::span<const FramedRows> inputs);

/// How rows are cut into packets of `lanes` elements.
///
/// The cuts fall on the 16-byte boundaries of a leading tensor, so at an odd width a row starts `phase`
/// elements after its first cut and only its two ends need masking. Every tensor laid out like the leader
/// then gets full-width accesses; any other is read element by element. Sums depend on the frame alone, so
/// the layout of an input never changes a result's bits.
struct Frame {
  int lanes = 1;
  /// Phases count from a multiple of this many elements: one packet, or two where so few threads share a
  /// row that they would otherwise split many 32-byte sectors between them.
  int alignment = 1;
  int first_phase = 0;
  int phase_step = 0;
  Index width = 0;

  /// The frame of an output.
  static Frame of(const Rows& leader);
  /// The frame of a contiguous, aligned tensor of the same shape, for ops that write no rows.
  static Frame of_dense(const Rows& like);

  [[nodiscard]] WS_HOST_DEVICE int phase(Index row) const {
    return static_cast<int>((first_phase + (static_cast<unsigned>(row) * phase_step)) & (alignment - 1));
  }

  /// Rows this far apart have the same phase.
  [[nodiscard]] int period() const;
  /// Packets that cover a row of any phase.
  [[nodiscard]] Index packets() const;
  [[nodiscard]] FramedRows frame(const Rows& input) const;
};

}  // namespace warpsmith
