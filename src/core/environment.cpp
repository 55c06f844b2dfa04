#include "core/environment.hpp"

#include <charconv>
#include <cstdlib>

#include "core/base.hpp"

namespace warpsmith {

std::string_view environment_text(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::string_view() : value;
}

bool environment_flag(const char* name) {
  const std::string_view text = environment_text(name);
  if (text.empty() || text == "0" || text == "false" || text == "off") return false;
  if (text == "1" || text == "true" || text == "on") return true;
  fail(ErrorKind::kValue, name, " is '", text, "', expected 1 or 0");
}

std::optional<int> environment_count(const char* name) {
  const std::string_view text = environment_text(name);
  if (text.empty()) return std::nullopt;
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || end != text.end() || count < 1) {
    fail(ErrorKind::kValue, name, " is '", text, "', expected a whole number from 1 up");
  }
  return count;
}

}  // namespace warpsmith
