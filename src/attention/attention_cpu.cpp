// A tile of queries meets each tile of keys that it sees. Scores have a line for each key.

#include "attention/tiles_cpu.hpp"
#include "core/parallel.hpp"

namespace warpsmith::attention {
namespace {

int tokens_in_tile(int tokens, int tile) { return lesser(tokens - (tile * kTile), kTile); }

struct Keys {
  HeadTile k;
  HeadTile v;
};

Keys load_keys(const Call& call, Index batch, Index kv_head, int tile) {
  const int count = tokens_in_tile(call.mask.keys, tile);
  return {{call.k, batch, kv_head, tile * kTile, call.qk_size, count},
          {call.v, batch, kv_head, tile * kTile, call.v_size, count}};
}

struct QueryTile {
  const Call& call;
  Index batch;
  Index head;
  int index;
  int first = index * kTile;
  int count = tokens_in_tile(call.mask.queries, index);

  [[nodiscard]] HeadTile load(const HeadTensor& x, int width) const {
    return {x, batch, head, first, width, count};
  }
  [[nodiscard]] const KeyTile& keys(int tile) const { return call.mask.tile(batch, tile); }

  /// Sets the scores that are not seen to `value`.
  void hide(Square& scores, int key_tile, int key_count, float value) const {
    for (int key = 0; key < key_count && !keys(key_tile).covers(index); ++key) {
      const Interval seen = call.mask.bounds_of(batch)[(key_tile * kTile) + key];
      for (int j = 0; j < kTile; ++j) scores[key][j] = seen.holds(first + j) ? scores[key][j] : value;
    }
  }

  /// Nothing that is hidden reaches the total, be it NaN.
  void add(HeadTile& total, const Square& weights, const HeadTile& values, int key_tile) const {
    if (keys(key_tile).covers(index)) {
      add_weighted<false>(total, weights, values);
    } else {
      add_weighted<true>(total, weights, values);
    }
  }
};

/// Turns a key's products into logits, and returns their derivatives.
Line to_logits(const Call& call, Line& dots) {
  Line slopes;
  slopes.fill(call.scale);
  if (call.softcap == 0) {
    for (float& dot : dots) dot *= call.scale;
    return slopes;
  }
  for (int j = 0; j < kTile; ++j) {
    const Score score = score_of(call, dots[j]);
    dots[j] = score.value;
    slopes[j] = score.slope;
  }
  return slopes;
}

/// The softmaxes of a tile's queries so far.
struct Softmaxes {
  Line max;
  Line sum{};

  Softmaxes() { max.fill(-INFINITY); }

  /// Turns logits into weights, and returns the factors of the earlier ones.
  Line add(std::span<Line> logits) {
    Line earlier = max;
    for (const Line& line : logits) {
      for (int j = 0; j < kTile; ++j) max[j] = line[j] > max[j] ? line[j] : max[j];
    }
    Line base;
    for (int j = 0; j < kTile; ++j) {
      base[j] = max[j] == -INFINITY ? 0 : max[j];
      earlier[j] = vector_exp(earlier[j] - base[j]);
    }
    Line added{};
    for (Line& line : logits) {
      for (int j = 0; j < kTile; ++j) added[j] += line[j] = vector_exp(line[j] - base[j]);
    }
    for (int j = 0; j < kTile; ++j) sum[j] = (sum[j] * earlier[j]) + added[j];
    return earlier;
  }
};

WS_VECTORIZED void forward_tile(const QueryTile& tile, const Keys* keys) {
  const Call& call = tile.call;
  const HeadTile q = tile.load(call.q, call.qk_size);
  HeadTile out(call.v_size, tile.count);
  Softmaxes softmaxes;
  Square scores;
  const Interval span = call.mask.key_span(tile.batch, tile.index);
  for (int index = span.begin; index < span.end; ++index) {
    if (!tile.keys(index).meets(tile.index)) continue;
    const auto& [k, v] = keys[index];
    write_dots(scores, k, q);
    for (int key = 0; key < k.tokens; ++key) to_logits(call, scores[key]);
    tile.hide(scores, index, k.tokens, -INFINITY);
    out.multiply(softmaxes.add(std::span(scores).first(k.tokens)));
    tile.add(out, scores, v, index);
  }
  Line factors{};
  for (int j = 0; j < tile.count; ++j) {
    const auto result = Softmax{softmaxes.max[j], softmaxes.sum[j]}.finish(call.sink(tile.head), *call.mask.poison);
    call.lse_at(tile.batch, tile.head, tile.first + j) = result.lse;
    factors[j] = result.factor;
  }
  out.multiply(factors);
  out.store(call.out, tile.batch, tile.head, tile.first);
}

void forward(const Call& call, const Target& /*target*/) {
  const MaskPlan& mask = call.mask;
  std::vector<Keys> keys(Index{mask.batches} * call.kv_heads * mask.key_tiles);
  parallel_for(std::ssize(keys), Index{kTile} * call.qk_size, [&](Index item) {
    const Index row = item / mask.key_tiles;
    keys[item] = load_keys(call, row / call.kv_heads, row % call.kv_heads, static_cast<int>(item % mask.key_tiles));
  });
  const Index rows = Index{mask.batches} * call.heads;
  parallel_for(rows * mask.query_tiles, Index{kTile} * mask.keys, [&](Index item) {
    const Index row = item / mask.query_tiles;
    forward_tile({call, row / call.heads, row % call.heads, static_cast<int>(item % mask.query_tiles)},
                 keys.data() + (row / call.group * mask.key_tiles));
  });
}

WS_VECTORIZED void backward_tile(const QueryTile& tile, const std::vector<Keys>& keys,
                                 std::vector<Keys>& gradients) {
  const Call& call = tile.call;
  const HeadTile q = tile.load(call.q, call.qk_size);
  const HeadTile out = tile.load(call.out, call.v_size);
  const HeadTile grad_out = tile.load(call.grad_out, call.v_size);
  Line lse{};
  // Summed as `grad_dots` is, so that the two cancel where a query sees one key.
  const Line deltas = dots_with(grad_out, [&](std::size_t i, int j) { return out.lines[i][j]; });
  for (int j = 0; j < tile.count; ++j) {
    lse[j] = backward_lse(call.lse_at(tile.batch, tile.head, tile.first + j));
    call.delta_at(tile.batch, tile.head, tile.first + j) = deltas[j];
  }
  HeadTile grad_q(call.qk_size, tile.count);
  Square weights;
  Square grad_dots;
  const Interval span = call.mask.key_span(tile.batch, tile.index);
  for (int index = span.begin; index < span.end; ++index) {
    if (!tile.keys(index).meets(tile.index)) continue;
    const auto& [k, v] = keys[index];
    write_dots(weights, k, q);
    write_dots(grad_dots, v, grad_out);
    Square slopes;
    for (int key = 0; key < k.tokens; ++key) slopes[key] = to_logits(call, weights[key]);
    for (int key = 0; key < k.tokens; ++key) {
      for (int j = 0; j < kTile; ++j) {
        weights[key][j] = vector_exp(weights[key][j] - lse[j]);
        grad_dots[key][j] = weights[key][j] * (grad_dots[key][j] - deltas[j]) * slopes[key][j];
      }
    }
    tile.hide(weights, index, k.tokens, 0);
    tile.hide(grad_dots, index, k.tokens, 0);
    tile.add(grad_q, grad_dots, k, index);
    tile.add(gradients[index].k, transposed(grad_dots, k.tokens), q, index);
    tile.add(gradients[index].v, transposed(weights, k.tokens), grad_out, index);
  }
  grad_q.store(call.grad_q, tile.batch, tile.head, tile.first);
}

void store_sink_gradient(const Call& call, Index head) {
  double sum = 0;
  for (Index batch = 0; batch < call.mask.batches; ++batch) {
    for (int query = 0; query < call.mask.queries; ++query) {
      const float delta = call.delta_at(batch, head, query);
      sum += sink_gradient(call.sink(head), call.lse_at(batch, head, query), delta);
    }
  }
  store_float(call.grad_sinks, head, static_cast<float>(sum));
}

void backward(const Call& call, const Target& /*target*/) {
  const MaskPlan& mask = call.mask;
  parallel_for(Index{mask.batches} * call.kv_heads, Index{kTile} * mask.keys, [&](Index item) {
    const Index batch = item / call.kv_heads;
    const Index kv_head = item % call.kv_heads;
    std::vector<Keys> keys;
    std::vector<Keys> gradients;
    for (int tile = 0; tile < mask.key_tiles; ++tile) {
      const int count = keys.emplace_back(load_keys(call, batch, kv_head, tile)).k.tokens;
      gradients.push_back({{call.qk_size, count}, {call.v_size, count}});
    }
    for (Index head = kv_head * call.group; head < (kv_head + 1) * call.group; ++head) {
      for (int tile = 0; tile < mask.query_tiles; ++tile) backward_tile({call, batch, head, tile}, keys, gradients);
    }
    for (int tile = 0; tile < mask.key_tiles; ++tile) {
      gradients[tile].k.store(call.grad_k, batch, kv_head, tile * kTile);
      gradients[tile].v.store(call.grad_v, batch, kv_head, tile * kTile);
    }
  });
  for (Index head = 0; call.grad_sinks && head < call.heads; ++head) store_sink_gradient(call, head);
}

}  // namespace

const Kernels kCpu{forward, backward};

}  // namespace warpsmith::attention
