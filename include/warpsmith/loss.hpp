#pragma once

#include <cstdint>
#include <optional>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

/// Cross-entropy comes in steps, so that a caller can make the logits a chunk of rows at a time:
/// `cross_entropy_totals` once over the batch, `cross_entropy_rows` on each chunk, `cross_entropy_reduce`
/// once at the end.
///
/// A target that is neither a class nor `ignore_index` throws on the CPU. On a GPU its row's loss and
/// gradient are NaN; with WARPSMITH_DEBUG=1 `cross_entropy_totals` waits for the stream and throws.
namespace warpsmith {

enum class Reduction : std::uint8_t { kMean, kSum, kNone };

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  float label_smoothing = 0.0F;
  std::optional<float> softcap;  ///< Logits become softcap · tanh(logit / softcap).
  float z_loss = 0.0F;           ///< Adds z_loss · logsumexp² to each row.
  bool token_scaling = false;    ///< Scales each row by its target's probability, held constant.
};

/// Places in the float32 `totals` vector.
enum CrossEntropyTotal : std::uint8_t {
  kLossScale,       ///< For a mean, 1 / the summed class weights of the kept rows; otherwise 1.
  kZLossScale,      ///< For a mean, 1 / the number of kept rows; otherwise 1.
  kClassWeightSum,  ///< The sum of all class weights.
  kKeptRows,        ///< The number of rows that are not ignored.
  kCrossEntropyTotals,
};

/// The uint8 scratch that `cross_entropy_totals` and `cross_entropy_reduce` need, whatever the shape.
inline constexpr std::int64_t kCrossEntropyWorkspaceBytes = 16384;

/// What every step knows about the batch, or about the chunk in hand.
struct Labels {
  TensorView target;            ///< int32 or int64 [M].
  OptionalTensor class_weight;  ///< [V], floating.
  TensorView totals;            ///< float32 [kCrossEntropyTotals], over the whole batch.
};

/// Writes `labels.totals`. With no kept row both scales of a mean are 0, and so is the mean.
void cross_entropy_totals(const Labels& labels, std::int64_t classes, const TensorView& workspace,
                          const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// float32 results: vectors [M] from `cross_entropy_rows`, scalars from `cross_entropy_reduce`.
struct LossTerms {
  TensorView loss;          ///< Already scaled, so that a mean is the sum over rows. Includes z_loss.
  OptionalTensor z_loss;    ///< The z-loss term alone.
  OptionalTensor accuracy;  ///< Per row, 1 where the argmax is the target; reduced, the share of kept rows.
};

struct LogitGradient {
  OptionalTensor upstream;  ///< The loss's gradient: one floating value, or [M]. Absent means 1.
  TensorView grad_logits;   ///< Output, like the logits. May be the logits themselves.
};

struct CrossEntropyRows {
  TensorView logits;                      ///< [M, V], floating.
  LossTerms terms;                        ///< Output; 0 on ignored rows.
  OptionalTensor predicted;               ///< Output, int64 [M]: the first argmax, -1 on ignored rows.
  OptionalTensor statistics;              ///< Output, float32 [M, 2], for cross_entropy_backward.
  std::optional<LogitGradient> gradient;  ///< Makes the gradient from the same read of the logits.
};

void cross_entropy_rows(const CrossEntropyRows& tensors, const Labels& labels,
                        const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// What `head_exponentials` made of all the classes, in one band or two.
struct CrossEntropyExponentials {
  TensorView powers;           ///< bfloat16 [M, N]. Changed in place.
  OptionalTensor more_powers;  ///< The same for the other classes. N is then a multiple of kRowDotColumns.
  TensorView runs;             ///< float32 [M, any, 2]: those of both bands, in order.
  TensorView picked;           ///< float32 [M].
  LossTerms terms;             ///< Output, with no accuracy.
  OptionalTensor upstream;     ///< As in LogitGradient.
  TensorView row_scale;        ///< Output, float32 [M].
};

/// Stands in for `cross_entropy_rows` where there is no soft cap or label smoothing. Afterwards the logits'
/// gradient is row_scale · powers. It writes one power of each row, and reads only the rows that have a shift.
void cross_entropy_exponentials(const CrossEntropyExponentials& tensors, const Labels& labels,
                                const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// Sums `rows` into `reduced`, which must have the same members, in FP64 and in a fixed order.
void cross_entropy_reduce(const LossTerms& rows, const TensorView& totals, const LossTerms& reduced,
                          const TensorView& workspace, const Execution& execution = {});

void cross_entropy_backward(const TensorView& logits, const TensorView& statistics, const Labels& labels,
                            const LogitGradient& gradient, const CrossEntropyOptions& options = {},
                            const Execution& execution = {});

/// y = x · factor with one rounding: applies the upstream gradient to gradients that were made in the forward
/// pass. x has y's shape, and y's dtype or float32; it may be y itself. `factor` is one floating value, or for
/// a matrix one for each row. Rows that would be multiplied by 1 in place are not touched.
void scale_gradient(const TensorView& x, const TensorView& factor, const TensorView& y,
                    const Execution& execution = {});

}  // namespace warpsmith
