#include "ffi/choice.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {

WS_RECORD(AdapterFactors, a, b, first_output, scale)
WS_RECORD(PackedAdapters, packed_a, packed_b)

WS_ENTRY(pack_adapters, const std::vector<AdapterFactors>& adapters, const PackedAdapters& packed,
         std::string_view backend) {
  pack_adapters(adapters, packed, execution_on(packed.a, backend));
}

WS_RECORD(AdapterDropout, rank, share, stream)
WS_RECORD(Dropout, x, random_state, out)

WS_ENTRY(adapter_dropout, const Dropout& tensors, const AdapterDropout& adapter, bool accumulate,
         std::string_view backend) {
  dropout(tensors, adapter, accumulate, execution_on(tensors.x, backend));
}

WS_RECORD(DroppedProduct, wide, thin, factor, random_state)

WS_ENTRY(dropped_product, const DroppedProduct& tensors, const std::vector<AdapterDropout>& adapters,
         std::string_view result, std::string_view backend) {
  using enum DroppedResult;
  const auto chosen = to_choice<DroppedResult>("dropped_product: result", result,
                                               {{"thin", kThin}, {"factor", kFactor}, {"wide", kWide}});
  dropped_product(tensors, adapters, chosen, execution_on(tensors.wide, backend));
}

}  // namespace warpsmith::ffi
