#pragma once

// The one matrix product: float or quantized operands, dense or grouped rows, optional steps, and one kind of
// output. The products of gemm.hpp and scaled_gemm.hpp are its common cases.

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "warpsmith/gemm.hpp"
#include "warpsmith/quant.hpp"

namespace warpsmith {

/// Float weights of a's dtype, each [n, K] or with groups [E, n, K], that lie one under another as one matrix W.
/// None is copied. If there are several, all but the last have a multiple of 64 rows.
struct Parts {
  static constexpr int kMost = 4;

  std::span<const TensorView> tensors;
  bool transposed = false;  ///< The product is a · Wᵀ, not a · W.
};

/// A quantized matrix for each group, each under the one before.
struct Stack {
  Quantized values;
  bool transposed = false;  ///< They are [N, K], not [K, N].
  /// The rows of a matrix, if there are more after each, such as zeros that keep blocks to one matrix.
  std::optional<std::int64_t> matrix_rows;
  /// The product has only the columns from this multiple of 128 on, and at most `most_columns` of them.
  std::int64_t first_column = 0;
  std::optional<std::int64_t> most_columns;
};

/// A low-rank term s · t, which extends the K loop. Both have the dtype of float weights. Beside quantized ones
/// they are bfloat16, and need MX operands, one group, or Hopper's FP8 kernel with bfloat16 results.
struct Tail {
  TensorView s;  ///< [R, r]. It is not gathered.
  TensorView t;  ///< [r, N], or with groups [E, r, N].
};

/// Row r of group e is alpha[e] · a[gather[r]] · b[e] + s[r] · t[e] + bias[e] + residual[r].
struct Product {
  std::variant<TensorView, Quantized> a;  ///< [R, K], or [any, K] with `gather`. Quantized only beside a Stack.
  std::variant<Parts, Stack> b;
  std::optional<Groups> groups;  ///< If absent, one group has all the rows.
  OptionalTensor gather;         ///< As in GroupedProduct.
  OptionalTensor bias;           ///< [E, N], or with one group [N].
  OptionalTensor alpha;          ///< float32 [E]. Not with a tail.
  std::optional<Tail> tail;
  OptionalTensor residual;   ///< [R, N]. It may be a Store's `out`, which is then added to.
  OptionalTensor workspace;  ///< uint8.
};

/// What becomes of the product. gemm.hpp and scaled_gemm.hpp describe the tensors of the same names.
namespace output {

struct Store {
  TensorView out;
};

using Scatter = GroupedScatter;

struct Glu {
  TensorView y;
  OptionalTensor preactivation;
  GluOptions options;
};

/// Only for a Stack.
struct GluCast {
  Quantized y;
  std::optional<Quantized> preactivation;
  GluOptions options;
};

struct GluBackward {
  TensorView preactivation;
  OptionalTensor row_scale;  ///< Ones if absent.
  TensorView grad_preactivation;
  TensorView scaled_y;
  OptionalTensor row_dots;
  GluOptions options;
};

/// Only for bfloat16 Parts, with no groups, gather, bias, alpha or residual.
struct Exponentials {
  TensorView target;
  std::int64_t first_class = 0;
  TensorView powers;
  TensorView runs;
  TensorView picked;
};

/// The same for a Stack that is not NVFP4. The powers are rounded to bfloat16 and cast.
struct ExponentialsCast {
  TensorView target;
  Quantized powers;
  TensorView runs;
  TensorView picked;
};

}  // namespace output

using Output = std::variant<output::Store, output::Scatter, output::Glu, output::GluCast, output::GluBackward,
                            output::Exponentials, output::ExponentialsCast>;

struct MatmulOptions {
  /// Does nothing if no kernel takes the whole call, or if separate steps are expected to be quicker. For dense
  /// floats, with no backend named, those steps are cuBLAS's products and elementwise kernels.
  bool unless_slower = false;
};

struct MatmulOutcome {
  enum class Status : std::uint8_t { kDone, kNeedsWorkspace, kSlower };

  Status status = Status::kDone;     ///< Nothing has been written unless it is kDone.
  std::int64_t workspace_bytes = 0;  ///< What the call needs, which depends on the backend and all its arguments.
};

/// Dispatches as "grouped_mm" with Parts, and as "scaled_mm" with a Stack.
[[nodiscard]] MatmulOutcome matmul(const Product& product, const Output& output, const MatmulOptions& options = {},
                                   const Execution& execution = {});

}  // namespace warpsmith
