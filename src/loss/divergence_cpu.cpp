#include "core/parallel.hpp"
#include "loss/divergence.hpp"
#include "loss/total_cpu.hpp"

namespace warpsmith {
namespace {

// Calls `body(column, term)` along a row.
template <class T, class Body>
void for_each_term(const DivergenceInputs& inputs, Index row, const Body& body) {
  const Vector own = inputs.own.row(row);
  const Vector other = inputs.other.row(row);
  with_measure(inputs.divergence.measure, [&](auto measure) {
    for (Index j = 0; j < inputs.own.width; ++j) {
      body(j, inputs.divergence.term<T>(measure, to_float(own.at<T>(j)), to_float(other.at<T>(j))));
    }
  });
}

template <class T>
void write_terms(const DivergenceForwardCall& call) {
  parallel_for(call.terms.count, call.terms.width, [&](Index row) {
    const Vector terms = call.terms.row(row);
    for_each_term<T>(call.inputs, row, [&](Index j, DivergenceTerm term) { terms.at<float>(j) = term.value; });
  });
}

template <class T>
void write_total(const DivergenceForwardCall& call) {
  const Rows& own = call.inputs.own;
  DivergenceTotal total = call.total;
  total.partial_count = lesser(own.count, kDivergencePartials);
  parallel_for(total.partial_count, own.width, [&](Index first) {
    double sum = 0;
    for (Index row = first; row < own.count; row += total.partial_count) {
      if (!call.inputs.mask.keeps(row)) continue;
      for_each_term<T>(call.inputs, row, [&](Index /*column*/, DivergenceTerm term) { sum += term.value; });
    }
    total.partials[first] = sum;
  });
  total_on_cpu(total);
}

void forward(const DivergenceForwardCall& call, const Target& /*target*/) {
  with_float_type(call.inputs.own.dtype, [&]<class T>(T) {
    if (call.total.loss == nullptr) {
      write_terms<T>(call);
    } else {
      write_total<T>(call);
    }
  });
}

void backward(const DivergenceBackwardCall& call, const Target& /*target*/) {
  with_float_type(call.grad_own.dtype, [&]<class T>(T) {
    parallel_for(call.grad_own.count, call.grad_own.width, [&](Index row) {
      const Vector out = call.grad_own.row(row);
      const Vector upstream = call.upstream.row(row);
      const bool kept = call.inputs.mask.keeps(row);
      for_each_term<T>(call.inputs, row, [&](Index j, DivergenceTerm term) {
        out.at<T>(j) = kept ? from_float<T>(term.slope * (upstream ? upstream.at<float>(j) : call.factor())) : T{};
      });
    });
  });
}

}  // namespace

const DivergenceKernels kDivergenceCpu{forward, backward};

}  // namespace warpsmith
