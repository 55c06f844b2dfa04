#include "engram/hash.hpp"

#include "core/parallel.hpp"
#include "core/registry.hpp"
#include "formats/host_table.hpp"
#include "warpsmith/engram.hpp"

namespace warpsmith {
namespace {

using namespace engram;

const HashKernels kHashCpu{cpu_pass, cpu_pass};
const Op<HashKernels> kHash("engram_hash", {{&kCpuBackend, &kHashCpu}, WS_IF_CUDA({&kCudaBackend, &kHashCuda})});

void require_table(const Arguments& check, Index size, Index offset) {
  check.require(is_table(size, offset), "sizes has a table of ", size, " rows at offset ", offset,
                ", expected at least one row, and all of them between 0 and ", INT_MAX);
}

void check_values(const Arguments& check, const HashCall& call, Device device, void* stream) {
  const HostTable offsets(call.offsets, device, stream);
  for (Index layer = 0; layer < call.offsets.rows; ++layer) {
    const HostTable sizes({call.sizes.row(layer).data, call.ids.columns - 1, call.tables, call.sizes.stream_stride,
                           call.sizes.column_stride, DType::kInt32},
                          device, stream);
    for (Index column = 0; column < call.offsets.columns; ++column) {
      require_table(check, sizes(column / call.tables, column % call.tables), offsets(layer, column));
    }
  }
}

void check_values(const Arguments& check, const RowsCall& call, Device device, void* stream) {
  const HostTable sizes(call.sizes, device, stream);
  for (Index column = 0, offset = 0; column < call.sizes.size(); ++column) {
    const Index size = sizes(column / call.sizes.columns, column % call.sizes.columns);
    require_table(check, size, offset);
    offset += size;
  }
  const HostTable ids(call.input_ids, device, stream);
  for (Index sequence = 0; sequence < call.input_ids.rows; ++sequence) {
    for (Index place = 0; place < call.input_ids.columns; ++place) {
      check.require(ids(sequence, place) < call.vocabulary, "input_ids[", sequence, ", ", place, "] is ",
                    ids(sequence, place), ", expected less than ", call.vocabulary);
    }
  }
}

}  // namespace

void engram_hash(const EngramHash& tensors, const Execution& execution) {
  const Device device = tensors.ids.device();
  const Arguments check(kHash.name(), device);
  HashCall call{as_ids(check("ids", tensors.ids)),
                as_matrix(check("multipliers", tensors.multipliers).dtype(DType::kInt64))};
  const Index layers = call.multipliers.rows;
  const Index longest = call.ids.columns;
  check.require_between("the number of columns of ids", longest, 2);
  check("multipliers", tensors.multipliers).shape({layers, longest});
  check("sizes", tensors.sizes).dtype(DType::kInt32).rank(3, 3);
  call.tables = tensors.sizes.size(2);
  const Index columns = (longest - 1) * call.tables;
  check("sizes", tensors.sizes).shape({layers, longest - 1, call.tables});
  call.offsets = as_matrix(check("offsets", tensors.offsets).dtype(DType::kInt32).shape({layers, columns}));
  check("rows", tensors.rows).dtype(DType::kInt32).shape({layers, call.ids.rows, columns}).output();
  call.sizes = as_streams(tensors.sizes);
  call.rows = as_streams(tensors.rows);
  if (checks_values(device)) check_values(check, call, device, execution.stream);
  kHash.run(&HashKernels::hash, call, device, execution);
}

void engram_rows(const EngramRows& tensors, Index pad_id, const Execution& execution) {
  const Device device = tensors.input_ids.device();
  const Arguments check(kHash.name(), device);
  RowsCall call{
      .input_ids = as_ids(check("input_ids", tensors.input_ids)),
      .position_ids = as_ids(check("position_ids", tensors.position_ids).shape(tensors.input_ids.shape())),
      .classes = check("classes", tensors.classes).dtype(DType::kInt32).rank(1, 1).vector(),
      .sizes = as_matrix(check("sizes", tensors.sizes).dtype(DType::kInt32)),
      .vocabulary = tensors.classes.numel(),
      .pad_id = pad_id};
  const Index tokens = call.count();
  call.multipliers =
      check("multipliers", tensors.multipliers).dtype(DType::kInt64).shape({call.sizes.rows + 1}).vector();
  call.rows =
      as_matrix(check("rows", tensors.rows).dtype(DType::kInt32).shape({tokens, call.sizes.size()}).output());
  call.depth = check("depth", tensors.depth).dtype(DType::kInt32).shape({tokens}).contiguous<int>();
  check.require(pad_id < call.vocabulary, "pad_id is ", pad_id, ", expected less than ", call.vocabulary);
  if (checks_values(device)) check_values(check, call, device, execution.stream);
  kHash.run(&HashKernels::rows, call, device, execution);
}

}  // namespace warpsmith
