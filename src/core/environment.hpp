#pragma once

// Variables are read at each call, so a change takes effect at once.

#include <optional>
#include <string_view>

namespace warpsmith {

/// Empty when the variable is unset.
std::string_view environment_text(const char* name);

/// "1", "true" or "on"; "0", "false", "off" or unset. Anything else throws.
bool environment_flag(const char* name);

/// A whole number from 1 up, or unset. Anything else throws.
std::optional<int> environment_count(const char* name);

}  // namespace warpsmith
