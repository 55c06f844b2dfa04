// A mixture-of-experts layer with no Python, on the CPU and on each GPU, checked against plain loops in FP64.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <random>
#include <utility>
#include <vector>
#include <warpsmith/warpsmith.hpp>

#include "arena.hpp"

namespace {

namespace ws = warpsmith;
using enum ws::DType;

constexpr std::int64_t kTokens = 37;
constexpr std::int64_t kHidden = 128;
constexpr std::int64_t kInner = 64;
constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kTopK = 2;

/// `logits` [T, E] are the router's. `gate_up` is [E, hidden, 2 · inner] and `down` is [E, inner, hidden].
ws::TensorView moe(Arena& arena, const ws::TensorView& x, const ws::TensorView& logits,
                   const ws::TensorView& gate_up, const ws::TensorView& down) {
  constexpr std::int64_t kRows = kTokens * kTopK;
  const ws::Execution execution = arena.execution();

  const ws::GateForward gate{.logits = logits,
                             .ids = arena.empty(kInt64, {kTokens, kTopK}),
                             .weights = arena.empty(kFloat32, {kTokens, kTopK}),
                             .workspace = arena.workspace(ws::gate_workspace_bytes(kExperts, kTopK))};
  ws::gate_forward(gate, {}, execution);

  const auto table = [&](Arena::Shape shape) { return arena.empty(kInt32, shape); };
  const ws::ExpertMapping mapping{.pos_to_expert = table({kRows}),
                                  .pos_to_token = table({kRows}),
                                  .pos_to_token_topk = table({kRows}),
                                  .token_topk_to_pos = table({kTokens, kTopK}),
                                  .expert_start = table({kExperts}),
                                  .expert_end = table({kExperts}),
                                  .num_tokens_per_expert = table({kExperts})};
  ws::expert_mapping(gate.ids, mapping, arena.workspace(ws::counting_workspace_bytes(kExperts)), 1, execution);

  // The first product gathers each expert's tokens and applies SwiGLU.
  const ws::Groups groups{.bounds = mapping.expert_end};
  const ws::TensorView workspace = arena.workspace(ws::grouped_workspace_bytes());
  const ws::TensorView inner = arena.empty(kBFloat16, {kRows, kInner});
  const ws::TensorView rows = arena.empty(kBFloat16, {kRows, kHidden});
  ws::grouped_mm_glu(
      {.a = x, .b = gate_up, .groups = groups, .gather = mapping.pos_to_token, .workspace = workspace},
      {.y = inner}, {}, execution);
  ws::grouped_mm({.a = inner, .b = down, .groups = groups, .workspace = workspace}, rows, execution);

  const ws::TensorView y = arena.empty(kBFloat16, {kTokens, kHidden});
  ws::reduce_forward({.x = rows, .token_topk_to_pos = mapping.token_topk_to_pos, .weights = gate.weights}, y,
                     execution);
  return y;
}

/// A bfloat16 is the top half of a float.
using BFloat16s = std::vector<std::uint16_t>;
double widen(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

struct Inputs {
  BFloat16s x, logits, gate_up, down;
};

Inputs random_inputs() {
  std::mt19937 generator(0);  // NOLINT(bugprone-random-generator-seed)
  const auto draw = [&](std::int64_t count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    BFloat16s values(count);
    for (std::uint16_t& bits : values) bits = std::bit_cast<std::uint32_t>(normal(generator)) >> 16U;
    return values;
  };
  return {draw(kTokens * kHidden, 1), draw(kTokens * kExperts, 1), draw(kExperts * kHidden * 2 * kInner, 0.1F),
          draw(kExperts * kInner * kHidden, 0.1F)};
}

std::vector<double> expected_row(const Inputs& in, std::int64_t token) {
  const auto score = [&](std::int64_t expert) { return std::exp(widen(in.logits[(token * kExperts) + expert])); };
  std::vector<std::int64_t> chosen(kExperts);
  std::iota(chosen.begin(), chosen.end(), 0);
  std::ranges::sort(chosen, {}, [&](std::int64_t expert) { return std::pair(-score(expert), expert); });
  chosen.resize(kTopK);
  double total = 0;
  for (const std::int64_t expert : chosen) total += score(expert);

  std::vector<double> y(kHidden);
  for (const std::int64_t expert : chosen) {
    for (std::int64_t i = 0; i < kInner; ++i) {
      double gate = 0;
      double up = 0;
      for (std::int64_t h = 0; h < kHidden; ++h) {
        const std::int64_t at = (((expert * kHidden) + h) * 2 * kInner) + i;
        gate += widen(in.x[(token * kHidden) + h]) * widen(in.gate_up[at]);
        up += widen(in.x[(token * kHidden) + h]) * widen(in.gate_up[at + kInner]);
      }
      const double value = score(expert) / total * up * gate / (1 + std::exp(-gate));
      for (std::int64_t h = 0; h < kHidden; ++h)
        y[h] += value * widen(in.down[(((expert * kInner) + i) * kHidden) + h]);
    }
  }
  return y;
}

/// The norm of the error over that of the expected output.
double relative_error(const Inputs& in, const BFloat16s& y) {
  double error = 0;
  double norm = 0;
  for (std::int64_t token = 0; token < kTokens; ++token) {
    const std::vector<double> expected = expected_row(in, token);
    for (std::int64_t h = 0; h < kHidden; ++h) {
      error = std::hypot(error, widen(y[(token * kHidden) + h]) - expected[h]);
      norm = std::hypot(norm, expected[h]);
    }
  }
  return error / norm;
}

}  // namespace

int main() try {
  constexpr double kTolerance = 1.0 / 128;  // The layer rounds to bfloat16 four times.
  const Inputs in = random_inputs();
  bool right = true;
  for (const ws::Device device : ws::devices()) {
    Arena arena(device);
    const ws::TensorView y = moe(arena, arena.upload(in.x, kBFloat16, {kTokens, kHidden}),
                                 arena.upload(in.logits, kBFloat16, {kTokens, kExperts}),
                                 arena.upload(in.gate_up, kBFloat16, {kExperts, kHidden, 2 * kInner}),
                                 arena.upload(in.down, kBFloat16, {kExperts, kInner, kHidden}));
    const double error = relative_error(in, arena.download<std::uint16_t>(y));
    std::cout << ws::describe(device) << ", backend " << ws::last_backend("grouped_mm") << ": relative error "
              << error << ", allowed " << kTolerance << '\n';
    right = right && error < kTolerance;
  }
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
