#include "orchestrator/process/events.hpp"

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <deque>

namespace parorch {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using AsioDescriptor = asio::posix::stream_descriptor;

/// What pending handlers keep alive after its handle has gone.
template <class Source>
struct Waiter {
  explicit Waiter(EventLoop& loop) : source(loop) {}

  void cancel() {
    cancelled = true;
    try {
      source.cancel();
    } catch (const boost::system::system_error&) {
      // The flag alone silences the callbacks.
    }
  }

  Source source;
  bool cancelled = false;
};

/// Calls `arm(source, handler)` again and again, and `action` each time that the wait ends.
template <class Source, class Arm, class Action>
class Repeater : public Watch {
 public:
  Repeater(EventLoop& loop, Arm arm, Action action)
      : state_(std::make_shared<State>(loop, std::move(arm), std::move(action))) {}
  ~Repeater() override { state_->cancel(); }
  Repeater(const Repeater&) = delete;
  Repeater& operator=(const Repeater&) = delete;

  Source& source() { return state_->source; }
  void start() { wait(state_); }

 private:
  struct State : Waiter<Source> {
    State(EventLoop& loop, Arm arming, Action acting)
        : Waiter<Source>(loop), arm(std::move(arming)), action(std::move(acting)) {}
    Arm arm;
    Action action;
  };

  static void wait(const std::shared_ptr<State>& state) {
    state->arm(state->source, [state](const error_code& error, auto... result) {
      if (error || state->cancelled) return;
      state->action(result...);
      if (!state->cancelled) wait(state);
    });
  }

  std::shared_ptr<State> state_;
};

template <class Source, class Arm, class Action>
auto make_repeater(EventLoop& loop, Arm arm, Action action) {
  return std::make_unique<Repeater<Source, Arm, Action>>(loop, std::move(arm), std::move(action));
}

class StreamState : public Waiter<AsioDescriptor>,
                    public std::enable_shared_from_this<StreamState> {
 public:
  StreamState(EventLoop& loop, Descriptor fd, std::function<void(std::string_view)> on_data,
              std::function<void()> on_end)
      : Waiter(loop), on_data_(std::move(on_data)), on_end_(std::move(on_end)) {
    source.assign(fd.release());
    source.native_non_blocking(true);
  }

  /// Whether there may be more at once.
  bool read_once() {
    if (cancelled || ended_) return false;
    std::array<char, 65536> buffer;  // NOLINT(*-member-init): read() fills what is used.
    const ssize_t count = read(source.native_handle(), buffer.data(), buffer.size());
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count <= 0) {
      ended_ = true;
      on_end_();
      return false;
    }
    on_data_({buffer.data(), static_cast<std::size_t>(count)});
    return true;
  }

  void await_data() {
    source.async_wait(AsioDescriptor::wait_read, [self = shared_from_this()](error_code error) {
      if (error) return;
      self->read_once();
      if (!self->cancelled && !self->ended_) self->await_data();
    });
  }

  void write(std::shared_ptr<const std::string> bytes) {
    unsent_bytes += bytes->size();
    queue_.push_back(std::move(bytes));
    if (queue_.size() == 1) flush();
  }

  std::size_t unsent_bytes = 0;

 private:
  void flush() {
    while (!queue_.empty() && !cancelled) {
      const std::string_view rest = std::string_view(*queue_.front()).substr(offset_);
      const ssize_t count = send(source.native_handle(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
        source.async_wait(AsioDescriptor::wait_write,
                          [self = shared_from_this()](error_code) { self->flush(); });
        return;
      }
      const std::size_t done = count < 0 ? rest.size() : static_cast<std::size_t>(count);
      unsent_bytes -= done;
      offset_ = done == rest.size() ? 0 : offset_ + done;
      if (done == rest.size()) queue_.pop_front();
    }
  }

  std::function<void(std::string_view)> on_data_;
  std::function<void()> on_end_;
  bool ended_ = false;
  std::deque<std::shared_ptr<const std::string>> queue_;
  std::size_t offset_ = 0;
};

class StreamHandle : public ByteStream {
 public:
  explicit StreamHandle(std::shared_ptr<StreamState> state) : state_(std::move(state)) {
    state_->await_data();
  }
  ~StreamHandle() override {
    state_->cancel();
    error_code ignored;
    state_->source.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }
  StreamHandle(const StreamHandle&) = delete;
  StreamHandle& operator=(const StreamHandle&) = delete;

  void drain() override {
    constexpr int kMaxReads = 32;                       // Twice the largest pipe.
    const std::shared_ptr<StreamState> state = state_;  // A callback may drop this handle.
    for (int reads = 0; reads < kMaxReads && state->read_once(); ++reads) {
    }
  }
  void write(std::shared_ptr<const std::string> bytes) override { state_->write(std::move(bytes)); }
  [[nodiscard]] std::size_t unsent_bytes() const override { return state_->unsent_bytes; }

 private:
  std::shared_ptr<StreamState> state_;
};

}  // namespace

std::shared_ptr<EventLoop> make_event_loop() { return std::make_shared<EventLoop>(); }

void run_until_idle(EventLoop& loop) {
  loop.restart();
  loop.run();
}

void defer(EventLoop& loop, std::function<void()> action) { asio::post(loop, std::move(action)); }

std::unique_ptr<Watch> every(EventLoop& loop, double period_s, std::function<void()> on_tick) {
  const std::chrono::microseconds period(static_cast<std::int64_t>(period_s * 1e6));
  const auto arm = [period](asio::steady_timer& timer, auto handler) {
    timer.expires_after(period);
    timer.async_wait(std::move(handler));
  };
  auto watch = make_repeater<asio::steady_timer>(loop, arm, std::move(on_tick));
  watch->start();
  return watch;
}

std::unique_ptr<Watch> watch_signals(EventLoop& loop, const std::vector<int>& signals,
                                     std::function<void(int)> on_signal) {
  const auto arm = [](asio::signal_set& set, auto handler) { set.async_wait(std::move(handler)); };
  auto watch = make_repeater<asio::signal_set>(loop, arm, std::move(on_signal));
  for (const int number : signals) watch->source().add(number);
  watch->start();
  return watch;
}

std::unique_ptr<Watch> watch_readable(EventLoop& loop, int fd, std::function<void()> on_ready) {
  const auto arm = [](AsioDescriptor& descriptor, auto handler) {
    descriptor.async_wait(AsioDescriptor::wait_read, std::move(handler));
  };
  auto watch = make_repeater<AsioDescriptor>(loop, arm, std::move(on_ready));
  watch->source().assign(checked(fcntl(fd, F_DUPFD_CLOEXEC, 3), "cannot copy a descriptor"));
  watch->start();
  return watch;
}

std::unique_ptr<ByteStream> open_stream(EventLoop& loop, Descriptor fd,
                                        std::function<void(std::string_view)> on_data,
                                        std::function<void()> on_end) {
  return std::make_unique<StreamHandle>(
      std::make_shared<StreamState>(loop, std::move(fd), std::move(on_data), std::move(on_end)));
}

}  // namespace parorch
