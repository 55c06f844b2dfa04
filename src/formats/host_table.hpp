#pragma once

#include "core/host_values.hpp"
#include "formats/matrix.hpp"

namespace warpsmith {

/// A table of integers as the host can read it.
class HostTable {
 public:
  HostTable(const Matrix& table, Device device, void* stream)
      : values_({table.data, table.column_stride, table.dtype}, table.columns, device, stream, table.rows,
                table.row_stride),
        table_(table) {
    table_.data = values_.vector().data;
  }
  /// `count` elements as a single column.
  HostTable(const Vector& column, Index count, Device device, void* stream)
      : HostTable(Matrix{column.data, count, 1, column.stride, 1, column.dtype}, device, stream) {}

  Index operator()(Index row, Index column = 0) const { return table_.integer(row, column); }

 private:
  HostValues values_;
  Matrix table_;
};

}  // namespace warpsmith
