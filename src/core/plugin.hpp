#pragma once

// Backends that users add while the program runs. A plug-in gets no `Call` struct, but the arguments that the
// binding received for an entry point, so an op needs no code for plug-ins. This layer never looks inside them.

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/selection.hpp"

namespace warpsmith {

/// The call of an entry point that this thread is in. A binding keeps one for the length of each call.
class EntryCall {
 public:
  /// A plug-in stands in for the whole entry, so only the first of the entry's steps is offered to it.
  enum class State : std::uint8_t { kOpen, kClosed, kTaken };

  /// A call made inside another comes from a plug-in, and starts closed so that it cannot come back there.
  EntryCall(std::string_view entry, const void* arguments, int count);
  ~EntryCall();
  EntryCall(const EntryCall&) = delete;
  EntryCall& operator=(const EntryCall&) = delete;

  /// Null for a call straight to the C++ API.
  static EntryCall* current();

  std::string_view entry;
  const void* arguments;
  int count;
  State state;

 private:
  EntryCall* outer_;
};

class Plugin {
 public:
  struct Answer {
    std::string refusal;  ///< Empty if the call was run.
    bool failed = false;  ///< It could not be loaded or compiled, which is never passed over in silence.
  };
  struct Tally {
    std::string entry;
    std::int64_t calls = 0;
  };

  Plugin() = default;
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  virtual ~Plugin() = default;

  /// Runs a call whose arguments have been checked, or says why not. `device` is current.
  virtual Answer offer(const EntryCall& call, Device device) = 0;
  /// The entries that it has, and how many calls of each it has run.
  [[nodiscard]] virtual std::vector<Tally> tallies() const = 0;
};

struct Registration {
  std::string op;
  const Backend* backend;  ///< Outlives the registration, since it may be the last that ran.
  std::shared_ptr<Plugin> plugin;
};

/// Never changed once it is shared, so a call keeps its plug-ins even if they are removed meanwhile.
using Registrations = std::shared_ptr<const std::vector<Registration>>;

/// Null while there are none, which costs one load to find out.
Registrations registrations();

/// Adds `plugin` to the backends of `op`. One name may serve several ops, each with its own capability and rank.
void add_plugin(std::string_view op, const Backend& backend, std::shared_ptr<Plugin> plugin);

/// Removes the plug-in `name` from `op`, or from all ops if that is empty.
void remove_plugin(std::string_view name, std::string_view op);

}  // namespace warpsmith
