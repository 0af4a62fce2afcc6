// Reads a Chrome trace as a stream, and keeps 48 bytes of each event that matters.
#pragma once

#include <deque>

#include "orchestrator/compare/profile.hpp"
#include "orchestrator/input/input_file.hpp"

namespace parorch::compare {

enum class EventKind : std::uint8_t { kernel, operation, label, runtime };

struct Event {
  double start_ms = 0;  ///< Since the first one in the file.
  double end_ms = 0;
  std::int64_t link = 0;   ///< A kernel's is that of the operator that launched it; 0 for none.
  float elements = 0;      ///< Of a collective.
  std::uint32_t name = 0;  ///< These four are places in Trace::words.
  std::uint32_t collective = 0;
  std::uint32_t process = 0;  ///< Of a kernel, its device.
  std::uint32_t thread = 0;
  EventKind kind = EventKind::operation;
  std::optional<Category> category;  ///< Our own traces state it.
};

struct Trace {
  std::deque<Event> kernels;
  std::deque<Event> host;
  std::deque<std::string> words;    ///< The first is empty.
  std::string unknown_category;     ///< The first of those whose events are left out.
  std::int64_t unknown_events = 0;  ///< How many those are.
  std::int64_t untimed_events = 0;  ///< Left out for want of a start and a duration.
  double origin_ms = 0;             ///< The file's own time for 0.
  /// The plain values outside the events, by paths such as "deviceProperties.0.name".
  std::map<std::string, std::string> about;
};

/// Throws InputError, also for a trace that ends early: its kernels come last.
Trace read_trace(InputFile& file);

}  // namespace parorch::compare
