// Under `launcher: own` the keepers start one launcher on each node, and the ranks make themselves
// known through the Python hook. This keeps the launchers' side, and says who is at fault.
#pragma once

#include <string>
#include <vector>

#include "orchestrator/classify/evidence.hpp"
#include "orchestrator/group/group.hpp"
#include "orchestrator/group/rank_log.hpp"

namespace parorch {

class Launchers {
 public:
  explicit Launchers(const GroupSpec& spec);

  RankEvidence& evidence(std::size_t node) { return processes_.ranks.at(node); }
  RankLog& log(std::size_t node) { return logs_.at(node); }
  void flush_logs();

  /// The first rank to speak settles the group's size, unless the user has.
  [[nodiscard]] bool may_resize_to(int ranks) const;
  void note_rank(const protocol::Hello& hello, const std::string& host, GroupEvidence& group);
  /// Whether the ranks' output and ends are known apart from their launchers'.
  [[nodiscard]] bool supervised() const { return supervised_; }

  [[nodiscard]] double moved_s() const;
  [[nodiscard]] std::optional<double> settled_at_s() const;
  /// By the ranks if they show a cause, else by the launchers.
  Verdict judge(GroupEvidence& group);

 private:
  [[nodiscard]] std::string log_name(std::size_t node) const;
  [[nodiscard]] std::optional<int> rank_named_by(std::size_t node, std::size_t ranks) const;
  /// They were the ranks' own ends after all, unless a launcher names another rank.
  void take_wrapped_exits(GroupEvidence& group) const;
  Verdict blame_launcher(std::size_t ranks);

  GroupEvidence processes_;  ///< The launchers, as if they were ranks.
  std::vector<RankLog> logs_;
  bool size_settled_;
  bool supervised_ = false;
};

/// Whether a supervised process runs, whose output its launcher repeats.
bool ranks_send_output(const GroupEvidence& group);

protocol::Error twice_the_same_rank(int rank);

/// For a rank that finds itself one of `world_size`, which is not the group's size.
protocol::Error wrong_size(const GroupSpec& spec, std::size_t ranks, int world_size);

}  // namespace parorch
