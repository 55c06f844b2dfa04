#pragma once

// Routing for mixtures of experts. T tokens each have K slots that hold the ids of E experts; the expert-major
// buffer has P rows of width H. Ids are int64 or int32, and one that is negative or past the last expert makes its
// slot dead. Positions are int32, and a negative one is dead.

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// The scratch memory, as aligned uint8, that topk_gate, group_topk and the gate need on a GPU. It is 0 unless
/// there are well over a thousand experts.
[[nodiscard]] std::int64_t gate_workspace_bytes(std::int64_t experts, std::int64_t k);

/// Writes the places of the K largest `scores` [T, E] to `ids`, int64 [T, K], best first. Of equals the lower index
/// comes first, and NaN ranks above everything, so the ids are always distinct and valid.
void topk_gate(const TensorView& scores, const TensorView& ids, const OptionalTensor& workspace,
               const Execution& execution = {});

/// The same for `groups` equal runs of the scores, each of which scores the sum of its `summed` largest.
void group_topk(const TensorView& scores, const TensorView& ids, const OptionalTensor& workspace,
                std::int64_t groups, std::int64_t summed, const Execution& execution = {});

enum class Scoring : std::uint8_t { kSigmoid, kSqrtSoftplus, kSoftmax };

/// How the chosen experts' scores a become weights: scale · a / (1e-20 + Σ a), or scale · a.
struct Weighting {
  Scoring scoring = Scoring::kSoftmax;
  bool normalize = true;
  float scale = 1.0F;
};

/// The experts are shared out evenly among `ep_size` ranks, and this tensor-parallel rank keeps every `tp_size`th.
struct Sharding {
  std::int64_t ep_size = 1;
  std::int64_t tp_rank = 0;
  std::int64_t tp_size = 1;
};

struct GateOptions {
  Weighting weighting;
  std::int64_t groups = 0;          ///< Equal runs of experts, each scored by the sum of its two best keys.
  std::int64_t top_groups = 0;      ///< Only the experts of this many groups are candidates.
  std::int64_t shared_experts = 0;  ///< S: slots appended with the ids E, E + 1, ... and weight 1.
  std::int64_t ep_rank = 0;         ///< Steers the choice among an expert's replicas.
  Sharding sharding;
};

struct GateForward {
  TensorView logits;               ///< [T, E]
  OptionalTensor bias;             ///< [E]. Added to the score, or under softmax to the logit, for ranking alone.
  OptionalTensor mask;             ///< bool [T]. Where false, every slot is dead.
  OptionalTensor fixed_ids;        ///< [T, K]. Taken in place of the best experts,
  OptionalTensor fixed_mask;       ///< bool [T]: in these rows only.
  OptionalTensor to_physical_map;  ///< [E + S, X + 1]: each expert's replicas, numbered below E + X.
  OptionalTensor logical_count;    ///< [E + S]: how many it has.
  TensorView ids;                  ///< Output, int64 [T, K + S].
  TensorView weights;              ///< Output, [T, K + S], of any floating dtype.
  OptionalTensor logical_ids;      ///< Output, int64 [T, K]: the choice before replicas and sharding.
  OptionalTensor workspace;
};

void gate_forward(const GateForward& tensors, const GateOptions& options = {}, const Execution& execution = {});

struct GateBackward {
  TensorView grad_weights;  ///< [T, K], without the shared slots.
  TensorView logits;
  TensorView logical_ids;
  TensorView grad_logits;  ///< Output.
  OptionalTensor workspace;
};

void gate_backward(const GateBackward& tensors, const Weighting& weighting = {}, const Execution& execution = {});

/// Writes 1e-20 + Σ_k weights[t, k] to `denominator`, float32 [T], and the weights divided by it to `normalized`.
void normalize_weight_forward(const TensorView& weights, const TensorView& denominator,
                              const TensorView& normalized, const Execution& execution = {});

/// An absent gradient counts as zeros.
void normalize_weight_backward(const OptionalTensor& grad_denominator, const OptionalTensor& grad_normalized,
                               const TensorView& weights, const TensorView& grad_weights,
                               const Execution& execution = {});

/// Kills the slots of other tensor-parallel ranks and renumbers the rest densely. `out` may be `ids`.
void mask_by_tp(const TensorView& ids, const TensorView& out, std::int64_t experts, const Sharding& sharding,
                const Execution& execution = {});

/// Keeps the leftmost of equal ids in each row, and puts -1 for the others. `out` may be `ids`.
void unique_groups(const TensorView& ids, const TensorView& out, const Execution& execution = {});

/// The scratch memory, as aligned uint8, that expert_mapping and group_count need on a GPU.
[[nodiscard]] std::int64_t counting_workspace_bytes(std::int64_t experts);

/// All are int32 outputs. An expert's slots come first in its range, in ascending order, and its padding last.
struct ExpertMapping {
  TensorView pos_to_expert;          ///< [P], with -1 on padding and past the last expert, like the next two.
  TensorView pos_to_token;           ///< [P]
  TensorView pos_to_token_topk;      ///< [P]: t · K + k.
  TensorView token_topk_to_pos;      ///< [T, K], with -1 in dead slots.
  TensorView expert_start;           ///< [E]
  TensorView expert_end;             ///< [E]: the next expert's start.
  TensorView num_tokens_per_expert;  ///< [E], rounded up to the alignment.
};

/// Sorts the slots of `ids` [T, K] by expert. If P is too small, the CPU throws; a GPU gives the slots that do not
/// fit their true positions, of P or more, for which reduce gives NaN.
void expert_mapping(const TensorView& ids, const ExpertMapping& mapping, const OptionalTensor& workspace,
                    std::int64_t alignment = 1, const Execution& execution = {});

/// Counts each expert's slots into `counts`, int32 [E].
void group_count(const TensorView& ids, const TensorView& counts, const OptionalTensor& workspace,
                 const Execution& execution = {});

/// fractions[e] = count[e] · E / (T · aux_topk), as float32 [E].
void aux_fi(const TensorView& ids, const TensorView& fractions, const OptionalTensor& workspace,
            std::int64_t aux_topk, const Execution& execution = {});

struct Expand {
  TensorView x;                  ///< [T, H], of any dtype.
  TensorView token_topk_to_pos;  ///< [T, K], from the same mapping as pos_to_expert.
  TensorView pos_to_expert;      ///< [P]
  TensorView y;                  ///< Output, [P, H]. It may be column-major, as a GEMM may want its scale factors.
};

/// Copies each token's bits to its positions, and zeroes the rows that have no expert.
void expand(const Expand& tensors, const Execution& execution = {});

/// y[t] = scale · Σ_k weights[t, k] · row_scales[p] · x[p], where p = token_topk_to_pos[t, k].
struct ReduceInputs {
  TensorView x;                  ///< [P, H]
  TensorView token_topk_to_pos;  ///< [T, K]
  OptionalTensor weights;        ///< [T, K], of any floating dtype.
  OptionalTensor row_scales;     ///< float32 [P]
  OptionalTensor scale;          ///< float32 [1]
};

/// Sums in FP32, by fused multiply-adds in the order of k. `y` is [T, H], in the dtype of x or in E4M3.
void reduce_forward(const ReduceInputs& inputs, const TensorView& y, const Execution& execution = {});

struct ReduceGradients {
  TensorView grad_y;
  TensorView uses;              ///< Output, int32 [P]: how many slots point at each row. More than one is an error.
  OptionalTensor grad_x;        ///< Output.
  OptionalTensor grad_weights;  ///< Output. Only this one needs the values of x.
};

void reduce_backward(const ReduceInputs& inputs, const ReduceGradients& gradients, const Execution& execution = {});

}  // namespace warpsmith
