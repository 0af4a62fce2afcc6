// The orchestrator's side of the ranks' socket: cuts connections into messages, serves the group's
// key-value store, and keeps what each rank reports. Garbage costs bounded memory.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "orchestrator/classify/evidence.hpp"
#include "orchestrator/group/group.hpp"
#include "orchestrator/group/step_counter.hpp"

namespace parorch {

struct ConnectionId {
  int node = 0;
  int number = 0;
  bool operator<(const ConnectionId& other) const {
    return std::pair(node, number) < std::pair(other.node, other.number);
  }
};

class RankMessages {
 public:
  using Line = std::shared_ptr<const std::string>;

  /// Writes what the ranks say into `evidence`, at its `now_s`.
  RankMessages(GroupEvidence& evidence, const Json& job,
               std::function<void(ConnectionId, const Line&)> reply);

  /// For what the Python hook says of the ranks as processes.
  struct Listener {
    /// Before the hello counts. It may change the rank, and `resize` the group.
    std::function<void(ConnectionId, protocol::Hello&)> on_hello;
    std::function<void(std::size_t rank, OutputStream, std::string_view bytes)> on_output;
  };
  void listen(Listener listener) { listener_ = std::move(listener); }
  /// The counter outlives this. Its steps then take the place of the program's own times.
  void count_steps(StepCounter& counter) { counter_ = &counter; }
  /// Of the evidence too.
  void resize(std::size_t ranks);
  /// A step that parorch has timed.
  void note_timed(std::size_t number, const protocol::Step& step);

  /// Sets protocol::kStopKey to the first step that no rank can have launched, unless it is set.
  void ask_to_stop();

  void receive(ConnectionId id, std::string_view bytes);
  void close(ConnectionId id);

  /// Whether any rank has sent a heartbeat or a step.
  [[nodiscard]] bool reports_progress() const { return reports_progress_; }
  /// Whether a process that the hook measures is connected as that rank.
  [[nodiscard]] bool has_hook(int rank) const;
  [[nodiscard]] bool timed_by_hook() const { return timed_by_hook_; }
  RankReport& report(int rank) { return reports_.at(rank); }
  std::vector<RankReport> take_reports();

 private:
  struct Connection {
    std::optional<std::size_t> rank;
    bool from_hook = false;
    std::optional<OutputStream> stream;  ///< It carries output, and no more messages.
    std::string partial;
    bool overlong = false;  ///< The rest of this line is skipped.
    std::set<std::string> wanted;
  };

  void handle(ConnectionId id, Connection& connection, std::string_view line);
  void greet(ConnectionId id, Connection& connection, protocol::Hello hello);
  void put(const protocol::Put& entry);
  void note(RankEvidence& rank, protocol::Progress progress);
  void note(RankEvidence& rank, const protocol::WaitStatus& status);
  void note(std::size_t number, protocol::Step step, bool timed_by_us);
  void note(std::size_t number, const protocol::Report& report, std::size_t line_bytes);

  GroupEvidence& evidence_;
  std::function<void(ConnectionId, const Line&)> reply_;
  std::map<ConnectionId, Connection> connections_;
  std::map<std::string, Line> store_;
  std::size_t store_bytes_ = 0;
  std::vector<RankReport> reports_;
  std::vector<std::size_t> figure_bytes_;
  Listener listener_;
  StepCounter* counter_ = nullptr;
  bool reports_progress_ = false;
  bool asked_to_stop_ = false;
  bool timed_by_us_ = false;
  bool timed_by_hook_ = false;
};

}  // namespace parorch
