#pragma once

// Block-scaled casts. docs/quantization.md has the arithmetic of each rule and the bytes of each layout.

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

enum class Element : std::uint8_t { kE4M3, kE5M2, kE2M1, kE5M6 };

/// How a block's scale follows from its amax, with Q the element's largest value.
enum class ScaleRule : std::uint8_t {
  kAmax,      ///< max(amax, floor) / Q, in kFloat32.
  kCeil,      ///< That, rounded up to a power of two.
  kMx,        ///< MXFP8's: amax · (1 / Q), rounded up to a power of two. For E4M3 and E5M2.
  kFloor,     ///< OCP's: amax's power of two over Q's, so the largest values may clip. Not for E5M6.
  kNvfp4,     ///< In kE4M3, under an FP32 amax of the tensor. For E2M1 in blocks of 16 along the data's rows.
  kLossless,  ///< E2M1 with power-of-two scales becomes E4M3 with the same values.
};

enum class ScaleType : std::uint8_t { kFloat32, kE8M0, kE4M3 };

/// Where the scales of a grid [R, C] lie.
enum class ScaleLayout : std::uint8_t {
  kRow,       ///< [R, C].
  kColumn,    ///< [C, R rounded up to 4].
  kPacked,    ///< [C / 4 rounded up, R rounded up to 4, 4], of E8M0.
  kPadded,    ///< [R, C] of bytes, rounded up to 4 on the axis that counts blocks and to 128 on the other.
  kSwizzled,  ///< [R / 128 rounded up, C / 4 rounded up, 32, 4, 4]: the 128x4 atoms of bytes.
};

/// Every choice of a cast of [M, K] values.
struct QuantFormat {
  /// A side of a block that is a whole row, or with transposed data a whole column. The other side is then 1.
  static constexpr int kWhole = 0;

  Element element = Element::kE4M3;
  int block_rows = 1;  ///< Each side is 1, 16, 32, 64, 128 or kWhole, and they are not both 1.
  int block_columns = 128;
  ScaleRule rule = ScaleRule::kAmax;
  ScaleType scale_type = ScaleType::kFloat32;
  ScaleLayout layout = ScaleLayout::kRow;
  bool transposed_data = false;    ///< The codes are stored [K, M].
  bool transposed_scales = false;  ///< The grid is transposed before it is laid out.
  /// A block of 1 x G or G x 1 takes the scale of the G x G tile that it lies in.
  bool square = false;
  /// The least amax of kAmax and kCeil, or 0 for the default: 6 · 2^-126 for E2M1 and otherwise 1e-4.
  float amax_floor = 0.0F;

  // kNvfp4 alone has these.
  bool amax_per_row = false;  ///< An amax for each row of the stored data.
  bool fast_math = false;     ///< A bfloat16 multiplier. Applies to plain bfloat16 input without `square`.
  bool stochastic = false;
  bool hadamard = false;  ///< Transforms each block first. The blocks must be whole, and run down the columns.
  std::uint16_t hadamard_signs = 0xD7E8;
};

/// Throws if the choices do not go together.
void check_format(const QuantFormat& format);

/// The sizes of the buffers for [rows, columns] values.
struct QuantSizes {
  std::array<std::int64_t, 2> data;  ///< In bytes. A row ends with zero codes up to a byte, or 12 for E5M6.
  std::int64_t scales;               ///< In elements, with the padding.
  std::int64_t amax;
};

[[nodiscard]] QuantSizes quant_sizes(const QuantFormat& format, std::int64_t rows, std::int64_t columns);

/// [rows, columns] values in a format.
struct Quantized {
  QuantFormat format;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  OptionalTensor data;    ///< uint8, with contiguous rows.
  OptionalTensor scales;  ///< float32 for kFloat32 and otherwise uint8. Contiguous, of any shape.
  OptionalTensor amax;    ///< For kNvfp4: float32 of rank 1, contiguous.
};

/// Casts silu(gate) · up · weight in place of x = [gate | up].
struct SwigluStep {
  /// The gate is clamped to at most this, and `up` to this magnitude.
  float limit = std::numeric_limits<float>::infinity();
  bool round_to_bfloat16 = false;
  OptionalTensor slots;    ///< int32 [rows]: a flat index into `weights`, or negative for a weight of 0.
  OptionalTensor weights;  ///< float32 [T, k]. Comes with `slots`.
  OptionalTensor experts;  ///< int32 [rows]. A row whose entry is negative is not read, and gives zeros.
  OptionalTensor
      clamp_counts;  ///< int64 [3], to which the numbers of gate > limit, up > limit and up < -limit are added.
};

struct Quantize {
  std::variant<TensorView, Quantized> x;  ///< Floats of rank 2, or values to cast again.
  /// Output. Without `data` only the scales are made, and without `scales` either, only the amax.
  Quantized y;
  std::optional<Quantized> second;   ///< Output: another cast from the same read, usually in the other direction.
  OptionalTensor gather;             ///< int32 [rows]: the row of x that each row is, or negative for zeros.
  std::optional<SwigluStep> swiglu;  ///< For floats.
  OptionalTensor random_state;       ///< int64 [2]: Philox's key and offset, for stochastic rounding.
  OptionalTensor skip;               ///< One float32. If it is 1, nothing is written.
};

struct QuantizeOptions {
  bool given_scales = false;  ///< The outputs' scales, and any amax, are read and not written.
  bool given_amax = false;
};

void quantize(const Quantize& tensors, const QuantizeOptions& options = {}, const Execution& execution = {});

/// `y` is floating and lies as the data does: [rows, columns], or [columns, rows] for transposed data. A Hadamard
/// transform is undone; clear the format's flag to keep it.
void dequantize(const Quantized& x, const TensorView& y, const Execution& execution = {});

/// The backward pass of a SwigluStep whose input was kept quantized.
struct SwigluBackwardQuantize {
  Quantized x;             ///< [P, 2H], not transposed.
  TensorView grad_y;       ///< Floating [P, H].
  OptionalTensor slots;    ///< As in SwigluStep. No slot may be named twice.
  OptionalTensor weights;  ///< As in SwigluStep.
  TensorView y;            ///< Output, floating [P, H]: the forward result again.
  TensorView grad_x;       ///< Output, floating [P, 2H].
  /// Output: the cast of the FP32 grad_x, in 1 x G blocks where G divides H. Not NVFP4.
  std::optional<Quantized> quantized_grad_x;
  OptionalTensor grad_weights;  ///< Output, float32 [T, k]. Comes with `weights`.
};

void swiglu_backward_quantize(const SwigluBackwardQuantize& tensors,
                              float limit = std::numeric_limits<float>::infinity(),
                              const Execution& execution = {});

/// The generator of stochastic rounding, Philox4x32-10. A row of `state`, int64 [N, 3], is a key, a subsequence and
/// an offset. A row of `words`, int32 [N, 4 D], gets D successive draws.
void philox(const TensorView& state, const TensorView& words, const Execution& execution = {});

/// The element rule of stochastic rounding: float32 [N] and a random uint8 for each give a uint8 E2M1 code each.
void round_stochastically(const TensorView& x, const TensorView& random, const TensorView& codes,
                          const Execution& execution = {});

}  // namespace warpsmith
