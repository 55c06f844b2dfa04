#pragma once

#include <cstdint>
#include <optional>

#include "warpsmith/backend.hpp"
#include "warpsmith/quant.hpp"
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
  TensorView logits;         ///< [M, V], floating.
  LossTerms terms;           ///< Output; 0 on ignored rows.
  OptionalTensor predicted;  ///< Output, int64 [M]: the first argmax, -1 on ignored rows.
  /// Output, float32 [M, 2], for cross_entropy_backward: the largest logit, and the sum of exp(logit - largest).
  /// Where the target has the largest, that sum may leave out the target's 1, and then has its sign bit set.
  OptionalTensor statistics;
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

/// What `matmul` made of all the classes as an `output::ExponentialsCast`.
struct CrossEntropyCastExponentials {
  /// [M, N] in blocks of 1 x 128, where 128 divides N: E4M3 with float32 scales, by the amax or the ceil rule.
  Quantized powers;
  TensorView runs;
  TensorView picked;
  LossTerms terms;
  OptionalTensor upstream;
  TensorView row_scale;
};

/// As `cross_entropy_exponentials`. It casts each target's block again.
void cross_entropy_cast_exponentials(const CrossEntropyCastExponentials& tensors, const Labels& labels,
                                     const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// Sums `rows` into `reduced`, which must have the same members, in FP64 and in a fixed order.
void cross_entropy_reduce(const LossTerms& rows, const TensorView& totals, const LossTerms& reduced,
                          const TensorView& workspace, const Execution& execution = {});

void cross_entropy_backward(const TensorView& logits, const TensorView& statistics, const Labels& labels,
                            const LogitGradient& gradient, const CrossEntropyOptions& options = {},
                            const Execution& execution = {});

/// The floats in the summary of a row's logits, or of some of them. Their meaning is private to the library.
inline constexpr std::int64_t kRowSummaryFloats = 9;

/// Some of the classes, such as one rank's. `cross_entropy_summarise` each band, `cross_entropy_merge` the
/// summaries, and then `cross_entropy_band_backward` each band. Targets and class weights are of all the classes.
struct ClassBand {
  TensorView logits;  ///< [M, N], floating.
  std::int64_t first_class = 0;
  std::int64_t classes = 0;  ///< Of all bands.
  float logit_scale = 1.0F;  ///< Multiplies the logits before the soft cap.
  TensorView summaries;      ///< float32 [M, kRowSummaryFloats], contiguous.
};

/// Writes the summaries, with `moments` those that a RowDistribution needs too.
void cross_entropy_summarise(const ClassBand& band, bool moments, const Labels& labels,
                             const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// Outputs, float32 [M] and 0 on ignored rows, that describe each row's softmax p.
struct RowDistribution {
  OptionalTensor entropy;
  OptionalTensor log_sum_squares;  ///< log Σ p².
  OptionalTensor mean_logit;       ///< After the scale and the cap, and weighted by the class weights.
};

struct CrossEntropyMerge {
  TensorView parts;  ///< float32 [B, M, kRowSummaryFloats], contiguous: the summaries of B bands, in any order.
  std::int64_t classes = 0;
  TensorView merged;  ///< Output, like one of the parts. It can be merged again.
  /// These outputs are as in CrossEntropyRows, and need the parts to cover all the classes.
  std::optional<LossTerms> terms;
  OptionalTensor predicted;
  RowDistribution distribution;
};

void cross_entropy_merge(const CrossEntropyMerge& tensors, const Labels& labels,
                         const CrossEntropyOptions& options = {}, const Execution& execution = {});

struct BandGradient {
  LogitGradient of_loss;
  OptionalTensor grad_entropy;  ///< Floating [M]: the gradient of each row's entropy. Needs the moments.
};

/// Reads the summaries, which must be merged from all the bands.
void cross_entropy_band_backward(const ClassBand& band, const BandGradient& gradient, const Labels& labels,
                                 const CrossEntropyOptions& options = {}, const Execution& execution = {});

/// y = x · factor with one rounding: applies the upstream gradient to gradients that were made in the forward
/// pass. x has y's shape, and y's dtype or float32; it may be y itself. `factor` is one floating value, or for
/// a matrix one for each row. Rows that would be multiplied by 1 in place are not touched.
void scale_gradient(const TensorView& x, const TensorView& factor, const TensorView& y,
                    const Execution& execution = {});

}  // namespace warpsmith
