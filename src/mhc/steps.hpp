#pragma once

// Every op of the family is a short list of these steps. A fused op runs the steps of the separate ones, and so has
// their bits.

#include <variant>
#include <vector>

#include "core/target.hpp"
#include "formats/stream_rows.hpp"
#include "warpsmith/mhc.hpp"

namespace warpsmith::mhc {

/// The projection's kernels take this many rows of fn at a time, which is all that 4 streams have.
inline constexpr int kMixGroup = 24;
/// Each stream's columns of the weights are padded with zeros to a multiple of this.
inline constexpr int kWidthStep = 128;
/// On a GPU the projection leaves a partial sum for each slab of this many padded columns.
inline constexpr int kSlabColumns = 1024;
/// A block of its backward pass takes this many.
inline constexpr int kBandColumns = 512;
/// Its kernels count tokens and columns in 32 bits.
inline constexpr Index kMaxProjected = Index{1} << 30;

struct Shape {
  Index tokens = 0;
  int streams = 1;
  Index width = 0;
  int mixes = 0;

  [[nodiscard]] WS_HOST_DEVICE int padded_mixes() const { return (mixes + kMixGroup - 1) / kMixGroup * kMixGroup; }
  [[nodiscard]] WS_HOST_DEVICE Index padded_width() const { return round_up(width, kWidthStep); }
  [[nodiscard]] WS_HOST_DEVICE Index padded_columns() const { return streams * padded_width(); }
  /// Floats in a token's row of `sums` or `factors`: one for each padded mix, then one for the norm.
  [[nodiscard]] WS_HOST_DEVICE int pitch() const { return padded_mixes() + 2; }
  [[nodiscard]] WS_HOST_DEVICE int scales() const { return mixes == streams ? 1 : 3; }
};

/// An apply if there is a layer_input, then a post step if there is a residual. An absent pre or post is all ones,
/// and an absent comb leaves the old residual out.
struct Layer {
  StreamRows pre;
  StreamRows layer_input;
  StreamRows layer_output;
  StreamRows post;
  StreamRows comb;
  StreamRows residual;
};

/// Carries the residual through some layers.
struct Chain {
  static constexpr int kMaxLayers = 12;  ///< They travel as kernel parameters.

  Shape shape;
  StreamRows residual;
  int count = 1;
  bool descending = false;   ///< Starts on the tokens that the step before has left in the cache.
  Layer layers[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): device code cannot index a std::array.
};

/// The post step's gradients. Without a residual it gives grad_post alone: each stream's dot with layer_output.
struct PostBackward {
  Shape shape;
  StreamRows grad_out;
  StreamRows layer_output;
  StreamRows grad_post;
  StreamRows residual;
  StreamRows post;
  StreamRows comb;
  StreamRows grad_layer_output;
  StreamRows grad_residual;
  StreamRows grad_comb;
};

/// Writes fn · norm_weight as `weights`, [padded mixes, padded columns].
struct Weigh {
  Shape shape;
  StreamRows fn;
  StreamRows norm_weight;
  float* weights = nullptr;
};

/// Writes `sums`, [slabs, tokens, pitch]: the products with the weights, and the sum of squares.
struct Project {
  Shape shape;
  StreamRows residual;
  const float* weights = nullptr;
  float* sums = nullptr;
  Index slabs = 0;
};

/// The work on each token's few numbers. A stage runs if its first operand is there.
struct Coefficients {
  Shape shape;
  MhcOptions options;
  // The end of the projection.
  const float* sums = nullptr;
  Index slabs = 0;
  StreamRows rstd;
  StreamRows mixes;
  // The split.
  StreamRows scale;
  StreamRows base;
  StreamRows pre;
  StreamRows post;
  StreamRows logits;
  // Sinkhorn, which may work in place.
  StreamRows comb;
};

/// The same stages in reverse.
struct CoefficientsBackward {
  Coefficients forward;  ///< With logits and a scale, the logits are scratch and are worked out again.
  // Sinkhorn.
  float* divisors = nullptr;  ///< Scratch, [2 · repeat - 1, streams, tokens].
  StreamRows grad_comb;
  StreamRows grad_logits;
  // The split.
  float* terms = nullptr;  ///< [mixes + scales, tokens]: what each token adds to grad_base and grad_scale.
  StreamRows grad_pre;
  StreamRows grad_pre_from_apply;
  StreamRows grad_post;
  StreamRows grad_mixes;
  // The start of the projection.
  float* factors = nullptr;  ///< [tokens, pitch]: rstd · grad_mixes, and what the norm multiplies the residual by.
};

/// Adds up `terms` over the tokens.
struct AffineBackward {
  Shape shape;
  const float* terms = nullptr;
  StreamRows grad_base;
  StreamRows grad_scale;

  WS_HOST_DEVICE void set(Index line, float total) const {
    if (line < shape.mixes) {
      grad_base.set(0, 0, line, total);
    } else {
      grad_scale.set(0, 0, line - shape.mixes, total);
    }
  }
};

/// grad_residual = the projection's gradient + pre · grad_layer_input + upstream.
struct ProjectBackward {
  Shape shape;
  StreamRows residual;
  StreamRows pre;
  StreamRows grad_layer_input;
  StreamRows upstream;
  StreamRows grad_residual;
  const float* weights = nullptr;
  const float* factors = nullptr;
  float* grad_weights = nullptr;  ///< [parts, padded mixes, padded columns], each from a share of the tokens.
  Index parts = 0;
};

struct WeighBackward {
  Weigh forward;
  const float* grad_weights = nullptr;
  Index parts = 0;
  StreamRows grad_fn;
  StreamRows grad_norm_weight;
};

using Step = std::variant<Chain, PostBackward, Weigh, Project, Coefficients, CoefficientsBackward, AffineBackward,
                          ProjectBackward, WeighBackward>;
using Steps = std::vector<Step>;

struct Kernels {
  void (*run)(const Steps&, const Target&);
};

extern const Kernels kCpu;
extern const Kernels kCuda;

}  // namespace warpsmith::mhc
