#include "core/parallel.hpp"
#include "formats/elements.hpp"
#include "rope/rope.hpp"

namespace warpsmith {
namespace {

template <class T>
void rotate_token(const RopeCall& call, const RotatedTensor& tensor, Index batch, Index token) {
  const Vector cos = call.cos.head(batch, 0, token);
  const Vector sin = call.sin.head(batch, 0, token);
  for (Index head = 0; head < tensor.heads; ++head) {
    const Vector in = tensor.in.head(batch, head, token);
    const Vector out = tensor.out.head(batch, head, token);
    for (Index i = 0; i < call.pairs; ++i) {
      const float first = to_float(in.at<T>(i));
      const float second = to_float(in.at<T>(i + call.pairs));
      const float sine = call.direction * load_float(sin, i);
      out.at<T>(i) = from_float<T>(turn(first, second, load_float(cos, i), -sine));
      out.at<T>(i + call.pairs) = from_float<T>(turn(second, first, load_float(cos, i), sine));
    }
    for (Index i = 2 * call.pairs; i < call.head_width; ++i) out.at<T>(i) = in.at<T>(i);
  }
}

void rotate(const RopeCall& call, const Target& /*target*/) {
  for (const RotatedTensor& tensor : {call.q, call.k}) {
    with_float_type(tensor.in.dtype, [&]<class T>(T) {
      parallel_for(call.batches * call.tokens, tensor.heads * call.head_width, [&](Index position) {
        rotate_token<T>(call, tensor, position / call.tokens, position % call.tokens);
      });
    });
  }
}

}  // namespace

const RopeKernels kRopeCpu{rotate};

}  // namespace warpsmith
