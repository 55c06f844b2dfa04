#include "adapter/adapter.hpp"

#include <algorithm>
#include <cmath>

#include "core/parallel.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

using adapter::kRun;

void multiply_on_cpu(const adapter::DroppedCall& call, const Target& /*target*/) {
  parallel_for(call.count(), call.depth() * kRun, call);
}

const adapter::Kernels kCpu{cpu_pass, cpu_pass, multiply_on_cpu};
const Op<adapter::Kernels> kAdapter("adapter",
                                    {{&kCpuBackend, &kCpu}, WS_IF_CUDA({&kCudaBackend, &adapter::kCuda})});

Matrix first_matrix(const TensorView& x) {
  return {x.data(), x.size(-2), x.size(-1), x.stride(-2), x.stride(-1), x.dtype()};
}

/// `rank_axis` is that of both tensors.
adapter::Factor factor_of(const TensorView& source, const TensorView& packed, int rank_axis, Index first,
                          Index first_rank) {
  const auto by_ranks = [&](const Matrix& matrix) { return rank_axis == -2 ? matrix : matrix.transposed(); };
  Matrix slab = by_ranks(first_matrix(packed));
  const Index each = slab.size();
  slab.data = static_cast<char*>(slab.data) + (first_rank * slab.row_stride * size_of(slab.dtype));
  slab.rows = round_up(source.size(rank_axis), kRun);
  return {by_ranks(first_matrix(source)),
          source.rank() == 3 ? source.stride(0) : 0,
          first,
          slab,
          each,
          packed.numel() / 2};
}

/// Calls `body(some)` for as many adapters at a time as a call holds.
template <class Adapter, class Body>
void for_each_batch(std::span<const Adapter> adapters, const Body& body) {
  for (std::size_t first = 0; first < adapters.size(); first += adapter::kMostInCall) {
    body(adapters.subspan(first, std::min<std::size_t>(adapter::kMostInCall, adapters.size() - first)));
  }
}

void check_factors(const Arguments& check, const AdapterFactors& adapter, const PackedAdapters& packed) {
  const auto& [a, b, first_output, scale] = adapter;
  const int axes = packed.a.rank() - 1;
  check("a", a).floating().rank(axes, axes);
  check("b", b).floating().rank(axes, axes);
  if (axes == 3) {
    check("a", a).shape({packed.a.size(1), a.size(1), packed.a.size(3)});
    check("b", b).shape({packed.a.size(1), b.size(1), a.size(1)});
  } else {
    check("a", a).shape({a.size(0), packed.a.size(2)});
    check("b", b).shape({b.size(0), a.size(0)});
  }
  check.require_between("first_output", first_output, 0, packed.b.size(-2) - b.size(-2));
}

adapter::Term term_of(const Arguments& check, const AdapterDropout& adapter, int first_rank) {
  const auto [rank, share, stream] = adapter;
  check.require(share >= 0 && share <= 1, "share is ", share, ", expected 0 to 1");
  check.require_between("rank", rank, 1, kMaxCount - first_rank - kRun);
  return {first_rank, first_rank + static_cast<int>(round_up(rank, kRun)),
          static_cast<std::uint32_t>(std::lround(share * 65536.0)), share < 1 ? 1 / (1 - share) : 0.0F, stream};
}

Vector state_of(const Arguments& check, const TensorView& state) {
  return check("random_state", state).dtype(DType::kInt64).shape({2}).vector();
}

}  // namespace

void pack_adapters(std::span<const AdapterFactors> adapters, const PackedAdapters& packed,
                   const Execution& execution) {
  const Arguments check("pack_adapters", packed.a.device());
  check("packed a", packed.a).floating().rank(3, 4);
  check("packed b", packed.b).dtype(packed.a.dtype()).rank(packed.a.rank(), packed.a.rank());
  Index ranks = 0;
  for (const AdapterFactors& adapter : adapters) {
    check_factors(check, adapter, packed);
    ranks += round_up(adapter.a.size(-2), kRun);
  }
  const Index experts = packed.a.rank() == 4 ? packed.a.size(1) : 1;
  const auto check_packed = [&](std::string_view name, const TensorView& x, Index rows, Index columns) {
    const Argument argument = x.rank() == 4 ? check(name, x).shape({2, experts, rows, columns})
                                            : check(name, x).shape({2, rows, columns});
    static_cast<void>(argument.contiguous<void>());
  };
  check_packed("packed a", packed.a, ranks, packed.a.size(-1));
  check_packed("packed b", packed.b, packed.b.size(-2), ranks);

  Index first_rank = 0;
  for_each_batch(adapters, [&](std::span<const AdapterFactors> some) {
    adapter::PackCall call{.experts = experts};
    auto* next = call.adapters.data();
    for (const auto& [a, b, first_output, scale] : some) {
      *next = {factor_of(a, packed.a, -2, 0, first_rank), factor_of(b, packed.b, -1, first_output, first_rank),
               scale};
      first_rank += next->a.packed.rows;
      call.size += next++->size();
    }
    kAdapter.run(&adapter::Kernels::pack, call, packed.a.device(), execution);
  });
}

void dropout(const Dropout& tensors, const AdapterDropout& adapter, bool accumulate, const Execution& execution) {
  const Arguments check("dropout", tensors.x.device());
  const Matrix x = as_matrix(check("x", tensors.x).floating());
  const Matrix out = as_matrix(check("out", tensors.out).like(tensors.x).output());
  const Index run_bytes = Index{kRun} * size_of(x.dtype);
  const adapter::DropoutCall call{x,
                                  out,
                                  state_of(check, tensors.random_state),
                                  term_of(check, adapter, 0),
                                  accumulate,
                                  x.splits_into(run_bytes) && out.splits_into(run_bytes)};
  kAdapter.run(&adapter::Kernels::dropout, call, tensors.x.device(), execution);
}

void dropped_product(const DroppedProduct& tensors, std::span<const AdapterDropout> adapters, DroppedResult result,
                     const Execution& execution) {
  const Arguments check("dropped_product", tensors.wide.device());
  check.require(!adapters.empty(), "there are no adapters, expected one or more");
  int ranks = 0;
  for (const AdapterDropout& adapter : adapters) ranks = term_of(check, adapter, ranks).end_rank;
  const auto operand = [&](Argument argument, DroppedResult role) {
    return as_matrix(role == result ? argument.output() : argument);
  };
  adapter::DroppedCall call{.result = result};
  call.wide = operand(check("wide", tensors.wide).floating(), DroppedResult::kWide);
  const DType dtype = call.wide.dtype;
  call.thin =
      operand(check("thin", tensors.thin).dtype(dtype).shape({call.wide.rows, ranks}), DroppedResult::kThin);
  Argument factor = check("factor", tensors.factor).shape({ranks, call.wide.columns});
  factor.dtype({dtype, result == DroppedResult::kFactor ? DType::kFloat32 : dtype});
  call.factor = operand(factor, DroppedResult::kFactor);
  call.state = state_of(check, tensors.random_state);

  for_each_batch(adapters, [&](std::span<const AdapterDropout> some) {
    call.first_rank = call.end_rank;
    auto* next = call.terms.data();
    for (const AdapterDropout& adapter : some) {
      *next = term_of(check, adapter, call.end_rank);
      call.end_rank = next++->end_rank;
    }
    call.term_count = static_cast<int>(some.size());
    kAdapter.run(&adapter::Kernels::multiply, call, tensors.wide.device(), execution);
  });
}

}  // namespace warpsmith
