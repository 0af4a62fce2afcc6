// The few things that the orchestrator and the keeper wait for, on one Asio loop. Dropping a handle
// cancels its callbacks, also from inside one of them. Only events.cpp pays for compiling Asio.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "orchestrator/process/descriptor.hpp"

namespace boost::asio {
class io_context;
}

namespace parorch {

using EventLoop = boost::asio::io_context;

std::shared_ptr<EventLoop> make_event_loop();

/// Until nothing waits on it.
void run_until_idle(EventLoop& loop);

/// Calls `action` from the loop, after whatever is running now.
void defer(EventLoop& loop, std::function<void()> action);

class Watch {
 public:
  virtual ~Watch() = default;
};

std::unique_ptr<Watch> every(EventLoop& loop, double period_s, std::function<void()> on_tick);

std::unique_ptr<Watch> watch_signals(EventLoop& loop, const std::vector<int>& signals,
                                     std::function<void(int)> on_signal);

/// For a descriptor that the caller reads in its own way, such as a listening socket.
std::unique_ptr<Watch> watch_readable(EventLoop& loop, int fd, std::function<void()> on_ready);

/// A pipe or socket that is read as bytes come. Only sockets can be written.
class ByteStream {
 public:
  virtual ~ByteStream() = default;
  /// Delivers now what has already arrived, up to a bound that an endless writer cannot stretch.
  virtual void drain() = 0;
  /// Never blocks. Bytes for a peer that has gone are dropped.
  virtual void write(std::shared_ptr<const std::string> bytes) = 0;
  [[nodiscard]] virtual std::size_t unsent_bytes() const = 0;
};

/// `on_end` comes once, after the last `on_data`.
std::unique_ptr<ByteStream> open_stream(EventLoop& loop, Descriptor fd,
                                        std::function<void(std::string_view)> on_data,
                                        std::function<void()> on_end);

}  // namespace parorch
