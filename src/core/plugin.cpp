#include "core/plugin.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>

#include "core/base.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

thread_local EntryCall* current_call = nullptr;

std::atomic<bool> any_registered = false;

struct Table {
  std::mutex mutex;
  Registrations rows;
  // These only grow.
  std::deque<std::string> texts;
  std::deque<Backend> backends;

  [[nodiscard]] std::vector<Registration> copy() const { return rows ? *rows : std::vector<Registration>(); }

  /// Returns the old rows, to be dropped outside the lock: that may run a plug-in's destructor.
  Registrations replace(std::vector<Registration> next) {
    any_registered = !next.empty();
    return std::exchange(rows, next.empty() ? nullptr : std::make_shared<const decltype(next)>(std::move(next)));
  }

  const Backend* keep(Backend backend) {
    backend.name = texts.emplace_back(backend.name);
    backend.capability.missing = texts.emplace_back(backend.capability.missing);
    return &backends.emplace_back(backend);
  }
};

// Never destroyed: a plug-in may belong to an interpreter that has ended by then.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

void check_backend(const Backend& backend) {
  const std::string_view name = backend.name;
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  if (name.empty() || name.find_first_not_of(kLetters) != std::string_view::npos) {
    fail(ErrorKind::kValue, "a plug-in's name is '", name, "', expected letters, digits, '_', '-' and '.'");
  }
  if (name == kCpuBackend.name || name == kCudaBackend.name || name == kSm90Backend.name) {
    fail(ErrorKind::kValue, "a plug-in's name is '", name, "', expected one that no built-in backend has");
  }
  if (const Capability& needs = backend.capability; needs.lowest < 0 || needs.lowest > needs.highest) {
    fail(ErrorKind::kValue, "plug-in '", name, "' is for sm_", needs.lowest, " to sm_", needs.highest,
         ", expected a range that is not empty");
  }
}

}  // namespace

EntryCall::EntryCall(std::string_view entry, const void* arguments, int count)
    : entry(entry), arguments(arguments), count(count), outer_(std::exchange(current_call, this)) {
  state = outer_ == nullptr ? State::kOpen : State::kClosed;
}

EntryCall::~EntryCall() { current_call = outer_; }

EntryCall* EntryCall::current() { return current_call; }

Registrations registrations() {
  if (!any_registered.load(std::memory_order_relaxed)) return nullptr;
  const std::scoped_lock lock(table().mutex);
  return table().rows;
}

void add_plugin(std::string_view op, const Backend& backend, std::shared_ptr<Plugin> plugin) {
  require_op(op);
  check_backend(backend);
  const std::scoped_lock lock(table().mutex);
  std::vector<Registration> rows = table().copy();
  if (std::ranges::any_of(rows,
                          [&](const auto& row) { return row.op == op && row.backend->name == backend.name; })) {
    fail(ErrorKind::kValue, "plug-in '", backend.name, "' is registered for ", op,
         " already, expected it to be unregistered first");
  }
  rows.push_back({std::string(op), table().keep(backend), std::move(plugin)});
  table().replace(std::move(rows));
}

void remove_plugin(std::string_view name, std::string_view op) {
  Registrations dropped;
  const std::scoped_lock lock(table().mutex);
  std::vector<Registration> rows = table().copy();
  const auto named = [&](const Registration& row) { return row.backend->name == name; };
  if (std::erase_if(rows, [&](const auto& row) { return named(row) && (op.empty() || row.op == op); }) == 0) {
    fail(ErrorKind::kValue, "no plug-in called '", name, "' is registered", op.empty() ? "" : " for ", op);
  }
  if (std::ranges::none_of(rows, named)) forget_backend(name);
  dropped = table().replace(std::move(rows));
}

}  // namespace warpsmith
