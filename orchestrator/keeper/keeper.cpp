#include "orchestrator/keeper/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <climits>
#include <csignal>
#include <nlohmann/json.hpp>

#include "common/base/cpus.hpp"
#include "common/base/error.hpp"
#include "common/protocol/messages.hpp"
#include "orchestrator/binding/binder.hpp"
#include "orchestrator/host/environment.hpp"
#include "orchestrator/keeper/endpoints.hpp"
#include "orchestrator/keeper/oom_kills.hpp"
#include "orchestrator/process/events.hpp"
#include "orchestrator/process/frames.hpp"
#include "orchestrator/process/process_table.hpp"
#include "orchestrator/process/spawn.hpp"
#include "orchestrator/process/step_lines.hpp"

namespace parorch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kAlivePeriodS = 0.25;
constexpr double kKillPeriodS = 0.05;
constexpr double kOrphanPatienceS = 60;
constexpr std::size_t kConnectionsPerRank = 8;
constexpr std::size_t kMaxUnsentBytes = 4 * protocol::kMaxLineBytes;

/// Blocks, so that a flood slows the rank that prints it and fills no memory. A link that has gone
/// shows as the end of standard input.
void send_frame(const std::string& step_node, const Frame& frame) {
  std::string bytes = encode_frame(frame);
  if (!step_node.empty()) bytes = to_step_lines(step_node, bytes);
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t count = write(STDOUT_FILENO, rest.data(), rest.size());
    if (count >= 0) {
      rest.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd link{.fd = STDOUT_FILENO, .events = POLLOUT};
      poll(&link, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

void signal_descendants(std::initializer_list<int> signals) {
  for (const pid_t pid : descendants_of(getpid())) {
    for (const int number : signals) kill(pid, number);
  }
}

class Keeper {
 public:
  Keeper(EventLoop& loop, std::string step_node) : loop_(loop), step_node_(std::move(step_node)) {
    watches_.push_back(watch_signals(loop, {SIGCHLD}, [this](int) { reap(); }));
    // Slurm signals every process of a job. What that means is for the orchestrator to say.
    watches_.push_back(watch_signals(loop, {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2},
                                     [this](int number) { send(FrameKind::signalled, number); }));
    watches_.push_back(watch_readable(loop, socket_.fd(), [this] { accept_connections(); }));
    watches_.push_back(every(loop, kAlivePeriodS, [this] { send(FrameKind::alive); }));
    link_ = open_stream(
        loop, Descriptor(checked(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3), "no standard input")),
        [this](std::string_view bytes) { receive(bytes); }, [this] { stop(0, kOrphanPatienceS); });
    const Json ready = {
        {"host", node_name()}, {"socket", socket_.path().string()}, {"port", port_.port()}};
    send(FrameKind::ready, 0, ready.dump());
  }

 private:
  struct Rank {
    int number = 0;
    std::unique_ptr<ByteStream> out;
    std::unique_ptr<ByteStream> err;
    bool running = true;
    bool stopped = false;  ///< It was alive and well when the keeper signalled it.
    bool frozen = false;
  };

  void send(FrameKind kind, int channel = 0, std::string_view payload = {}) const {
    send_frame(step_node_, {kind, channel, payload});
  }

  void receive(std::string_view bytes) {
    const auto take = [this](std::string_view node, std::string_view own) {
      if (node == step_node_) frames_.feed(own, [this](const Frame& frame) { obey(frame); });
    };
    if (step_node_.empty()) return take("", bytes);
    step_lines_.feed(bytes, take);
  }

  void obey(const Frame& frame) {
    if (frame.kind == FrameKind::launch && !ending_) {
      try {
        launch(Json::from_cbor(frame.payload));
      } catch (const std::exception& error) {
        send(FrameKind::trouble, 0, error.what());
      }
    } else if (frame.kind == FrameKind::stop) {
      const Json order = Json::parse(frame.payload);
      stop(order.at("grace_s"), order.at("patience_s"));
    } else if (const auto found = connections_.find(frame.channel); found != connections_.end()) {
      if (frame.kind == FrameKind::data && found->second->unsent_bytes() < kMaxUnsentBytes) {
        found->second->write(std::make_shared<const std::string>(frame.payload));
      } else {
        disconnect(frame.channel);
      }
    }
  }

  void launch(const Json& order) {
    Variables shared = inherited_environment();
    for (const char* name :
         {"TORCHELASTIC_USE_AGENT_STORE", kLaunchCpusVariable, kOptimizerCpusVariable}) {
      shared.erase(name);
    }
    for (const auto& entry : order.at("env").items()) {
      shared.erase(entry.key());
      if (!entry.value().is_null()) shared[entry.key()] = entry.value();
    }
    most_connections_ = kConnectionsPerRank * order.value("most_ranks", order.at("ranks").size());
    shared[protocol::kSocketVariable] = socket_.path();
    const std::vector<std::string> command = order.at("command");
    const Descriptor nothing(checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "/dev/null"));
    SpawnRequest request{.program = find_program(command.front(), shared),
                         .arguments = {command.begin() + 1, command.end()},
                         .in = nothing.get()};
    std::optional<Binder> binder;
    try {
      if (order.contains("bind")) binder.emplace(order.at("bind").get<BindRequest>(), shared);
    } catch (const InputError& error) {
      return send(FrameKind::trouble, 1, error.what());
    }
    for (const Json& rank : order.at("ranks")) {
      request.env = shared;
      for (const auto& entry : rank.at("env").items()) request.env[entry.key()] = entry.value();
      DescriptorPair out = order.value("terminal", false) ? make_terminal() : make_pipe();
      DescriptorPair err = make_pipe();
      request.out = out.child.get();
      request.err = err.child.get();
      const int number = rank.at("rank");
      const auto start = [&] {
        ranks_[spawn(request)] = {number, relay(std::move(out.parent), FrameKind::out, number),
                                  relay(std::move(err.parent), FrameKind::err, number)};
      };
      if (binder) {
        const Json binding = binder->start(static_cast<int>(ranks_.size()), request.env, start);
        send(FrameKind::bound, number, binding.dump());
      } else {
        start();
      }
    }
  }

  std::unique_ptr<ByteStream> relay(
      Descriptor fd, FrameKind kind, int channel, std::function<void()> on_end = [] {}) {
    return open_stream(
        loop_, std::move(fd), [=, this](std::string_view bytes) { send(kind, channel, bytes); },
        std::move(on_end));
  }

  void accept_connections() {
    while (Descriptor fd = socket_.accept()) {
      if (connections_.size() >= most_connections_) drain_connections();  // Some may have ended.
      if (connections_.size() >= most_connections_) return;
      const int id = next_connection_++;
      connections_[id] = relay(std::move(fd), FrameKind::data, id, [this, id] { disconnect(id); });
    }
  }

  void disconnect(int id) {
    connections_.erase(id);
    send(FrameKind::closed, id);
  }

  void drain_connections() {
    for (auto next = connections_.begin(); next != connections_.end();) (next++)->second->drain();
  }

  /// So that whatever a rank said arrives before the news of its end.
  void drain() {
    accept_connections();
    drain_connections();
    for (auto& [pid, rank] : ranks_) {
      rank.out->drain();
      rank.err->drain();
    }
  }

  /// Whether any child is left. Orphans become children, so with none there is no descendant.
  bool reap() {
    while (true) {
      int status = 0;
      const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
      if (pid == 0) return true;
      if (pid < 0) break;
      const auto found = ranks_.find(pid);
      if (found == ranks_.end() || !found->second.running) continue;
      found->second.running = false;
      drain();
      report_exit(found->second, status);
    }
    if (ending_) finish({});
    return false;
  }

  void report_exit(const Rank& rank, int wait_status) {
    const Json news = {{"wait_status", wait_status},
                       {"stopped", rank.stopped},
                       {"frozen", rank.frozen},
                       {"oom_kills", oom_kills_.since_start()}};
    send(FrameKind::exited, rank.number, news.dump());
  }

  /// A later order can only hasten the end.
  void stop(double grace_s, double patience_s) {
    const auto after = [now = Clock::now()](double seconds) {
      return now + std::chrono::milliseconds(std::lround(seconds * 1e3));
    };
    kill_at_ = std::min(kill_at_, after(grace_s));
    give_up_at_ = std::min(give_up_at_, after(patience_s));
    if (!ending_) begin_ending();
    if (grace_s == 0) press();
  }

  void begin_ending() {
    const bool any_left = reap();
    ending_ = true;
    drain();
    send(FrameKind::stopping);
    if (!any_left) return finish({});
    for (auto& [pid, rank] : ranks_) {
      const auto state = rank.running ? process_state(pid) : std::nullopt;
      rank.stopped = rank.running && !(state && state->dying);
      rank.frozen = state && state->frozen;
    }
    signal_descendants({SIGTERM, SIGCONT});
    watches_.push_back(every(loop_, kKillPeriodS, [this] { press(); }));
  }

  /// Again and again, since a process may fork between the look and the signal.
  void press() {
    if (!reap() || Clock::now() < kill_at_) return;
    if (Clock::now() >= give_up_at_ && killed_) return finish(descendants_of(getpid()));
    // A whole group at once, which no chain of forks inside it can outrun.
    for (const auto& [pid, rank] : ranks_) {
      if (rank.running) kill(-pid, SIGKILL);
    }
    signal_descendants({SIGKILL});
    killed_ = true;
  }

  void finish(const std::vector<pid_t>& survivors) {
    if (std::exchange(finished_, true)) return;
    drain();
    for (const auto& [pid, rank] : ranks_) {
      if (rank.running) report_exit(rank, SIGKILL);
    }
    send(FrameKind::done, 0, Json{{"survivors", survivors}}.dump());
    watches_.clear();
    link_.reset();
    connections_.clear();
    ranks_.clear();
  }

  EventLoop& loop_;
  std::string step_node_;
  StepLineReader step_lines_;
  RankSocket socket_;
  PortClaim port_;
  OomKills oom_kills_;
  FrameReader frames_;
  std::unique_ptr<ByteStream> link_;
  std::vector<std::unique_ptr<Watch>> watches_;
  std::map<pid_t, Rank> ranks_;
  std::map<int, std::unique_ptr<ByteStream>> connections_;
  std::size_t most_connections_ = 0;
  int next_connection_ = 0;
  bool ending_ = false;
  bool killed_ = false;
  bool finished_ = false;
  Clock::time_point kill_at_ = Clock::time_point::max();
  Clock::time_point give_up_at_ = Clock::time_point::max();
};

}  // namespace

int run_keeper(const std::string& step_node) {
  std::signal(SIGPIPE, SIG_IGN);
  try {
    checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot become a subreaper");
    const auto loop = make_event_loop();
    Keeper keeper(*loop, step_node);
    run_until_idle(*loop);
    return 0;
  } catch (const std::exception& error) {
    signal_descendants({SIGKILL});
    send_frame(step_node, {FrameKind::trouble, 0, error.what()});
    return 1;
  }
}

}  // namespace parorch
