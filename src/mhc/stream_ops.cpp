// The ops that mix streams by given coefficients: expand, apply, post and recompute.

#include "mhc/call.hpp"

namespace warpsmith {
namespace {

using mhc::Call;
using mhc::Chain;
using mhc::Layer;
using mhc::PostBackward;

const auto kExpand = mhc::make_op("mhc_expand");
const auto kApply = mhc::make_op("mhc_apply");
const auto kPost = mhc::make_op("mhc_post");
const auto kRecompute = mhc::make_op("mhc_recompute");

/// A chain that starts from `residual`, whose sizes become the call's.
Chain chain_from(Call& call, std::string_view name, const TensorView& residual) {
  call.size_from(name, residual);
  return {call.shape, call.input(name, residual, {call.shape.tokens, call.shape.streams, call.shape.width})};
}

/// `suffix` follows each name in an error.
void add_post_inputs(Layer& layer, const Call& call, const MhcPost& inputs, const std::string& suffix = "") {
  const auto [tokens, streams, width, mixes] = call.shape;
  layer.layer_output = call.input("layer_output" + suffix, inputs.layer_output, {tokens, width});
  layer.post = call.input("post" + suffix, inputs.post, {tokens, streams});
  layer.comb = call.input("comb" + suffix, inputs.comb, {tokens, streams, streams});
}

StreamRows next_residual(const Call& call, std::string_view name, const TensorView& out, const TensorView& old) {
  call.check(name, out).like(old);
  return call.output(name, out, {call.shape.tokens, call.shape.streams, call.shape.width});
}

}  // namespace

void mhc_expand_forward(const TensorView& x, const TensorView& residual, const Execution& execution) {
  Call call(kExpand, x);
  call.size_from("residual", residual);
  const auto [tokens, streams, width, mixes] = call.shape;
  const Layer layer{.layer_output = call.input("x", x, {tokens, width}),
                    .residual = call.output("residual", residual, {tokens, streams, width})};
  call.run({Chain{.shape = call.shape, .layers = {layer}}}, execution);
}

void mhc_expand_backward(const TensorView& grad_residual, const TensorView& grad_x, const Execution& execution) {
  Call call(kExpand, grad_residual);
  Chain chain = chain_from(call, "grad_residual", grad_residual);
  chain.layers[0].layer_input = call.output("grad_x", grad_x, {call.shape.tokens, call.shape.width});
  call.run({chain}, execution);
}

void mhc_apply_forward(const MhcApply& inputs, const TensorView& layer_input, const Execution& execution) {
  Call call(kApply, inputs.residual);
  Chain chain = chain_from(call, "residual", inputs.residual);
  chain.layers[0] = {call.input("pre", inputs.pre, {call.shape.tokens, call.shape.streams}),
                     call.output("layer_input", layer_input, {call.shape.tokens, call.shape.width})};
  call.run({chain}, execution);
}

void mhc_apply_backward(const MhcApply& inputs, const TensorView& grad_layer_input, const MhcApply& gradients,
                        const Execution& execution) {
  Call call(kApply, inputs.residual);
  const StreamRows residual = chain_from(call, "residual", inputs.residual).residual;
  const auto [tokens, streams, width, mixes] = call.shape;
  const Layer spread{.layer_output = call.input("grad_layer_input", grad_layer_input, {tokens, width}),
                     .post = call.input("pre", inputs.pre, {tokens, streams}),
                     .residual = call.output("grad_residual", gradients.residual, {tokens, streams, width})};
  const PostBackward dots{call.shape, residual, spread.layer_output,
                          call.output("grad_pre", gradients.pre, {tokens, streams})};
  call.run({dots, Chain{.shape = call.shape, .layers = {spread}}}, execution);
}

void mhc_post_forward(const MhcPost& inputs, const TensorView& out, const Execution& execution) {
  Call call(kPost, inputs.residual);
  Chain chain = chain_from(call, "residual", inputs.residual);
  add_post_inputs(chain.layers[0], call, inputs);
  chain.layers[0].residual = next_residual(call, "out", out, inputs.residual);
  call.run({chain}, execution);
}

void mhc_post_backward(const MhcPost& inputs, const TensorView& grad_out, const MhcPost& gradients,
                       const Execution& execution) {
  Call call(kPost, inputs.residual);
  const StreamRows residual = chain_from(call, "residual", inputs.residual).residual;
  const auto [tokens, streams, width, mixes] = call.shape;
  Layer layer;
  add_post_inputs(layer, call, inputs);
  const PostBackward step{
      .shape = call.shape,
      .grad_out = call.input("grad_out", grad_out, {tokens, streams, width}),
      .layer_output = layer.layer_output,
      .grad_post = call.output("grad_post", gradients.post, {tokens, streams}),
      .residual = residual,
      .post = layer.post,
      .comb = layer.comb,
      .grad_layer_output = call.output("grad_layer_output", gradients.layer_output, {tokens, width}),
      .grad_residual = call.output("grad_residual", gradients.residual, {tokens, streams, width}),
      .grad_comb = call.output("grad_comb", gradients.comb, {tokens, streams, streams})};
  call.run({step}, execution);
}

void mhc_recompute(const TensorView& residual, const MhcLayers& layers, const Execution& execution) {
  Call call(kRecompute, residual);
  Chain chain = chain_from(call, "residual", residual);
  const std::size_t count = layers.pres.size();
  const std::size_t posts = layers.layer_outputs.size();
  call.check.require(count >= 1, "pres is empty, expected at least one layer");
  call.check.require(posts == count || posts == count - 1, "layer_outputs has ", posts, " entries, expected ",
                     count, " or ", count - 1);
  const auto require_length = [&](std::string_view name, std::span<const TensorView> list, std::size_t length) {
    call.check.require(list.size() == length, name, " has ", list.size(), " entries, expected ", length);
  };
  require_length("posts", layers.posts, posts);
  require_length("combs", layers.combs, posts);
  require_length("layer_inputs", layers.layer_inputs, count);
  require_length("residuals", layers.residuals, posts);

  mhc::Steps steps;
  chain.count = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string suffix = "s[" + std::to_string(i) + "]";
    Layer& layer = chain.layers[chain.count++];
    layer = {call.input("pre" + suffix, layers.pres[i], {call.shape.tokens, call.shape.streams}),
             call.output("layer_input" + suffix, layers.layer_inputs[i], {call.shape.tokens, call.shape.width})};
    if (i < posts) {
      add_post_inputs(layer, call, {layers.layer_outputs[i], residual, layers.posts[i], layers.combs[i]}, suffix);
      layer.residual = next_residual(call, "residual" + suffix, layers.residuals[i], residual);
    }
    if (chain.count == Chain::kMaxLayers || i + 1 == count) {
      steps.emplace_back(chain);
      chain.residual = layer.residual;
      chain.count = 0;
    }
  }
  call.run(steps, execution);
}

}  // namespace warpsmith
