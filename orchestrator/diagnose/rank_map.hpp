// Works out the rank behind a pid, a local rank or an srun task, and each rank's host, from all
// that the logs mention. What they leave open stays unknown.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "orchestrator/diagnose/job_log.hpp"

namespace parorch::diagnose {

class RankMap {
 public:
  explicit RankMap(const JobLog& job);

  /// With the rank and the host filled in, where they follow.
  [[nodiscard]] Identity complete(Identity who) const;
  /// The ranks that a line of this node may have come from.
  [[nodiscard]] std::vector<int> ranks_beside(const Identity& who) const;
  [[nodiscard]] const std::string& host_of(int rank) const { return hosts_.at(rank); }
  /// At least; and exactly, if `knows_size`.
  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] bool knows_size() const { return knows_size_; }

 private:
  void link_pids(std::vector<Identity>& all);
  void number_spawned(const JobLog& job, std::vector<Identity>& all);
  void find_nodes(const std::vector<Identity>& all);
  void place_ranks(const std::vector<Identity>& all, int size);
  void fill_from_pid(Identity& who) const;
  [[nodiscard]] int first_rank_of(const Identity& who) const;

  std::multimap<int, Identity> by_pid_;
  /// Several values show that the key does not tell nodes apart.
  std::map<std::string, std::set<int>> first_rank_by_node_;
  std::map<std::string, std::set<int>> first_rank_by_host_;
  std::map<std::string, std::set<std::string>> hosts_by_node_;
  std::set<std::string> hosts_with_hidden_gpus_;
  std::vector<std::string> hosts_;
  int node_size_ = 0;
  bool tasks_are_ranks_ = false;
  bool one_node_ = false;
  bool knows_size_ = false;
};

}  // namespace parorch::diagnose
