#include "core/parallel.hpp"
#include "engram/gate.hpp"

namespace warpsmith::engram {
namespace {

float row_dot(const Vector& a, const Vector& b, Index width) {
  double sum = 0;
  for (Index j = 0; j < width; ++j) sum += double{load_float(a, j)} * load_float(b, j);
  return static_cast<float>(sum);
}

void forward(const GateCall& call, const Target& /*target*/) {
  const Extent extent = call.extent;
  parallel_for(extent.tokens * extent.streams, extent.width, [&](Index index) {
    const Index token = index / extent.streams;
    const Index stream = index % extent.streams;
    const Vector x = call.x.row(token, stream);
    const Vector k = call.k.row(token, stream);
    const Vector v = call.v.row(token);
    const Vector weight = call.weight.row(stream);
    double dot = 0;
    for (Index j = 0; j < extent.width; ++j)
      dot += double{load_float(x, j)} * weight.at<float>(j) * load_float(k, j);
    const GateSums sums{row_dot(x, x, extent.width), row_dot(k, k, extent.width), static_cast<float>(dot),
                        call.inverse_rms != nullptr ? row_dot(v, v, extent.width) : 0};
    const GateStatistics row = call.finish(sums);
    call.save(index, row, sums);
    if (!call.y) return;
    const Vector y = call.y.row(token, stream);
    for (Index j = 0; j < extent.width; ++j) {
      store_float(y, j, fmaf(row.gate, load_float(v, j), call.options.add_x ? load_float(x, j) : 0));
    }
  });
}

Index workspace_bytes(const Extent& extent, const Target& /*target*/) {
  return extent.tokens * extent.streams * Index{sizeof(GateFactors)};
}

void token_gradients(const GateGradientCall& call, Index token, GateFactors* factors) {
  const Extent extent = call.extent;
  const Vector v = call.v.row(token);
  for (Index stream = 0; stream < extent.streams; ++stream) {
    const Index index = (token * extent.streams) + stream;
    GateGradientSums sums{row_dot(call.grad_y.row(token, stream), v, extent.width)};
    if (call.grad_normed) sums.normed = row_dot(call.grad_normed.row(token, stream), v, extent.width);
    factors[stream] = call.factors(call.statistics[index], call.grad_normed ? call.inverse_rms[index] : 0, sums);
  }
  for (Index j = 0; j < extent.width; ++j) {
    float grad_v = 0;
    for (Index stream = 0; stream < extent.streams; ++stream) {
      const auto read = [&](const StreamRows& input) { return load_float(input.row(token, stream), j); };
      const GateFactors& row = factors[stream];
      const float upstream = read(call.grad_y);
      const float x = read(call.x);
      const float k = read(call.k);
      const float weight = call.weight.row(stream).at<float>(j);
      grad_v = fmaf(row.gate, upstream, grad_v);
      if (call.grad_normed) grad_v = row.add_norm_to_grad_v(grad_v, read(call.grad_normed), load_float(v, j));
      store_float(call.grad_x.row(token, stream), j, row.grad_x(call.options.add_x ? upstream : 0, x, k, weight));
      store_float(call.grad_k.row(token, stream), j, row.grad_k(x, k, weight));
    }
    store_float(call.grad_v.row(token), j, grad_v);
  }
}

void backward(const GateGradientCall& call, const Target& /*target*/) {
  const Extent extent = call.extent;
  auto* factors = static_cast<GateFactors*>(call.workspace);
  parallel_for(extent.tokens, extent.channels(),
               [&](Index token) { token_gradients(call, token, factors + (token * extent.streams)); });
  parallel_for(extent.channels(), extent.tokens, [&](Index channel) {
    const Index stream = channel / extent.width;
    const Index j = channel % extent.width;
    double sum = 0;
    for (Index token = 0; token < extent.tokens; ++token) {
      sum += double{factors[(token * extent.streams) + stream].of_dot} * load_float(call.x.row(token, stream), j) *
             load_float(call.k.row(token, stream), j);
    }
    call.grad_weight[channel] = static_cast<float>(sum);
  });
}

}  // namespace

const GateKernels kGateCpu{forward, workspace_bytes, backward};

}  // namespace warpsmith::engram
