#pragma once

// What the backends of topk_gate and the gate receive. gate_rows.hpp has what they do with each token.

#include <algorithm>

#include "core/target.hpp"
#include "routing/ranking.hpp"
#include "routing/shard.hpp"

namespace warpsmith {

/// The scratch memory of a team: two tables of a word for each expert, and two of a word for each slot.
struct Scratch {
  static constexpr int kWarpsPerBlock = 4;
  static constexpr Index kMostSharedWords = 3072;

  int experts = 0;
  int k = 0;
  Key* workspace = nullptr;

  [[nodiscard]] WS_HOST_DEVICE Index words() const { return 2 * (Index{experts} + k); }

  /// How many blocks have their scratch in the workspace on a GPU, or 0 if it fits in shared memory.
  [[nodiscard]] Index workspace_blocks() const {
    return words() <= kMostSharedWords ? 0 : std::clamp<Index>((Index{1} << 20) / words(), 1, 256);
  }
};

/// What all three calls start with.
struct TokenRows {
  Matrix logits;
  Scratch scratch;
};

struct TopkCall : TokenRows {
  ExpertGroups groups;  ///< If there are any, they are what is chosen.
  Matrix ids;
};

/// The replicas of each logical expert.
struct Replicas {
  Matrix ids;
  Vector counts;
  int ep_rank = 0;
};

struct GateCall : TokenRows {
  Weighting weighting;
  Vector bias;
  Vector mask;
  Matrix fixed_ids;
  Vector fixed_mask;
  ExpertGroups groups;
  int top_groups = 0;
  Replicas replicas;
  Shard shard;
  Matrix ids;
  Matrix weights;
  Matrix logical_ids;
};

struct GateGradientCall : TokenRows {
  Weighting weighting;
  Matrix grad_weights;
  Matrix logical_ids;
  Matrix grad_logits;
};

struct GateKernels {
  void (*topk)(const TopkCall&, const Target&);
  void (*forward)(const GateCall&, const Target&);
  void (*backward)(const GateGradientCall&, const Target&);
};

extern const GateKernels kGateCpu;
extern const GateKernels kGateCuda;

}  // namespace warpsmith
