#pragma once

// Routing for mixtures of experts. T tokens each have K slots that hold the ids of E experts; the expert-major
// buffer has P rows of width H. Ids are int64 or int32, and one that is negative or past the last expert makes its
// slot dead. Positions are int32, and a negative one is dead.

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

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
