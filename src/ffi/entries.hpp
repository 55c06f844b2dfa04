#pragma once

#include <span>
#include <string_view>

namespace warpsmith::ffi {

/// An exported function that plug-ins may stand in for.
struct Entry {
  std::string_view name;
  std::string_view parameters;  ///< What a plug-in gets, as Python would write it: all but `backend`.
  int count;                    ///< With `backend`,
  int backend_index;            ///< which is here, or -1.
};

/// In order of name. The build writes the table from the sources in this folder.
std::span<const Entry> entries();

}  // namespace warpsmith::ffi
