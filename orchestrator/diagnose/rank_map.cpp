#include "orchestrator/diagnose/rank_map.hpp"

#include <algorithm>
#include <numeric>

namespace parorch::diagnose {
namespace {

/// A job of no more ranks that names one host is taken to have no other.
constexpr int kUsualNodeSize = 8;

template <class Value>
const Value* only_value(const std::map<std::string, std::set<Value>>& table,
                        const std::string& key) {
  const auto found = table.find(key);
  return found != table.end() && found->second.size() == 1 ? &*found->second.begin() : nullptr;
}

/// Containers give the same pids on every node.
bool may_be_same_node(const Identity& a, const Identity& b) {
  if (!a.host.empty() && !b.host.empty()) return a.host == b.host;
  return a.node == b.node || a.node.empty() || b.node.empty();
}

}  // namespace

RankMap::RankMap(const JobLog& job) {
  std::vector<Identity> all;
  int size = job.world_size;
  for (const Source& source : job.sources) {
    all.push_back(source.who);
    size = std::max(size, source.communicator_size);
  }
  knows_size_ = size > 0;
  for (const auto& entry : job.mentions) all.push_back(entry.first);
  const int stated = size;
  for (const Identity& who : all) size = std::max(size, who.rank + 1);
  for (std::size_t i = 0; i < job.sources.size(); ++i) {
    if (all[i].rank < 0 && job.sources[i].communicator_size == size)
      all[i].rank = std::min(job.sources[i].communicator_rank, size - 1);
  }
  tasks_are_ranks_ = !job.has_launchers && std::ranges::none_of(all, [](const Identity& who) {
    return who.task >= 0 && who.rank >= 0 && who.rank != who.task;
  });
  link_pids(all);
  number_spawned(job, all);
  link_pids(all);
  find_nodes(all);

  std::set<std::string> hosts;
  std::set<std::string> nodes;
  for (const Identity& who : all) {
    if (!who.host.empty()) hosts.insert(who.host);
    if (!who.node.empty() && (who.local_rank >= 0 || who.task >= 0)) nodes.insert(who.node);
  }
  const bool starts_at_0 = std::ranges::all_of(
      first_rank_by_node_, [](const auto& entry) { return *entry.second.rbegin() == 0; });
  one_node_ = hosts.size() <= 1 && nodes.size() <= 1 && starts_at_0 &&
              size <= (node_size_ > 0 ? std::max(node_size_, kUsualNodeSize) : kUsualNodeSize);
  for (Identity& who : all) {
    who = complete(who);
    size = std::max(size, who.rank + 1);
  }
  const bool has_tasks =
      std::ranges::any_of(all, [](const Identity& who) { return who.task >= 0; });
  knows_size_ = (knows_size_ && size == stated) || (tasks_are_ranks_ && has_tasks) ||
                std::ranges::any_of(job.mentions, [](const auto& at) { return at.second.stopped; });
  place_ranks(all, size);
}

void RankMap::fill_from_pid(Identity& who) const {
  if (who.pid < 0) return;
  std::set<std::string> hosts;
  std::set<int> ranks;
  std::set<int> local_ranks;
  const auto [first, last] = by_pid_.equal_range(who.pid);
  for (auto at = first; at != last; ++at) {
    const Identity& other = at->second;
    if (!may_be_same_node(who, other)) continue;
    if (who.local_rank >= 0 && other.local_rank >= 0 && who.local_rank != other.local_rank)
      continue;
    if (!other.host.empty()) hosts.insert(other.host);
    if (other.rank >= 0) ranks.insert(other.rank);
    if (other.local_rank >= 0) local_ranks.insert(other.local_rank);
  }
  if (hosts.size() > 1) return;
  if (who.host.empty() && hosts.size() == 1) who.host = *hosts.begin();
  if (who.rank < 0 && ranks.size() == 1) who.rank = *ranks.begin();
  if (who.local_rank < 0 && local_ranks.size() == 1) who.local_rank = *local_ranks.begin();
}

void RankMap::link_pids(std::vector<Identity>& all) {
  const auto index = [&] {
    by_pid_.clear();
    for (const Identity& who : std::set(all.begin(), all.end())) {
      if (who.pid >= 0) by_pid_.emplace(who.pid, who);
    }
  };
  index();
  for (Identity& who : all) fill_from_pid(who);
  index();
}

/// torchrun names the ranks that it stops by their pids alone.
void RankMap::number_spawned(const JobLog& job, std::vector<Identity>& all) {
  std::map<std::string, std::map<int, std::vector<Identity*>>> by_node;
  std::size_t next = job.sources.size();
  for (const auto& entry : job.mentions) {
    Identity& who = all[next++];
    if (who.pid >= 0 && (entry.second.spawned || who.local_rank >= 0))
      by_node[who.node][who.pid].push_back(&who);
  }
  for (const auto& [node, by_pid] : by_node) {
    int local = 0;
    const bool consistent = std::ranges::all_of(by_pid, [&](const auto& entry) {
      const int place = local++;
      return std::ranges::all_of(entry.second, [&](const Identity* who) {
        return who->local_rank < 0 || who->local_rank == place;
      });
    });
    if (!consistent) continue;
    local = 0;
    for (const auto& [pid, mentions] : by_pid) {
      for (Identity* who : mentions) who->local_rank = local;
      ++local;
    }
  }
}

void RankMap::find_nodes(const std::vector<Identity>& all) {
  std::map<std::pair<std::string, int>, int> pid_by_gpu;
  for (const Identity& who : all) {
    if (!who.host.empty()) hosts_by_node_[who.node].insert(who.host);
    if (who.device >= 0 &&
        pid_by_gpu.emplace(std::pair(who.host, who.device), who.pid).first->second != who.pid)
      hosts_with_hidden_gpus_.insert(who.host);
  }
  for (const Identity& who : all) {
    const bool by_device = who.local_rank < 0 && !hosts_with_hidden_gpus_.contains(who.host);
    const int local = by_device ? who.device : who.local_rank;
    node_size_ = std::max(node_size_, local + 1);
    if (who.rank < 0 || local < 0 || local > who.rank) continue;
    first_rank_by_node_[who.node].insert(who.rank - local);
    const std::string* host = who.host.empty() ? only_value(hosts_by_node_, who.node) : &who.host;
    if (host != nullptr) first_rank_by_host_[*host].insert(who.rank - local);
  }
}

int RankMap::first_rank_of(const Identity& who) const {
  if (const int* first = only_value(first_rank_by_host_, who.host)) return *first;
  // Lines that nothing keeps apart may be those of several hosts.
  const bool mixed = hosts_by_node_.contains(who.node) && hosts_by_node_.at(who.node).size() > 1;
  if (const int* first = only_value(first_rank_by_node_, who.node); first != nullptr && !mixed)
    return *first;
  if (one_node_) return 0;
  const std::int64_t by_task = std::int64_t{who.task} * node_size_;
  return who.task >= 0 && !tasks_are_ranks_ && node_size_ > 0 && by_task < kMostRanks
             ? static_cast<int>(by_task)
             : kUnknown;
}

Identity RankMap::complete(Identity who) const {
  fill_from_pid(who);
  if (who.host.empty() && !who.node.empty()) {
    if (const std::string* host = only_value(hosts_by_node_, who.node)) who.host = *host;
  }
  if (who.rank < 0 && tasks_are_ranks_) who.rank = who.task;
  if (who.local_rank < 0 && !hosts_with_hidden_gpus_.contains(who.host))
    who.local_rank = who.device;
  if (who.rank < 0 && who.local_rank >= 0) {
    const int first = first_rank_of(who);
    if (first >= 0 && who.local_rank < kMostRanks - first) who.rank = first + who.local_rank;
  }
  return who;
}

void RankMap::place_ranks(const std::vector<Identity>& all, int size) {
  hosts_.resize(static_cast<std::size_t>(size));
  int spacing = 0;
  for (const auto& [host, firsts] : first_rank_by_host_) {
    for (const int first : firsts) spacing = std::gcd(spacing, first);
  }
  // A node has at least the local ranks that were seen, and no node's first rank lies within it.
  const int each = spacing > 0 && spacing <= kUsualNodeSize && first_rank_by_host_.size() > 1 &&
                           std::ssize(first_rank_by_host_) * spacing >= size
                       ? spacing
                       : node_size_;
  for (const auto& [host, firsts] : first_rank_by_host_) {
    if (firsts.size() != 1) continue;
    for (int rank = *firsts.begin(); rank < std::min(size, *firsts.begin() + each); ++rank)
      hosts_[rank] = host;
  }
  for (const Identity& who : all) {
    if (who.rank >= 0 && !who.host.empty()) hosts_[who.rank] = who.host;
  }
}

std::vector<int> RankMap::ranks_beside(const Identity& who) const {
  const int first = who.node.empty() && who.host.empty() ? kUnknown : first_rank_of(who);
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    const bool elsewhere = !who.host.empty() && !hosts_[rank].empty() && hosts_[rank] != who.host;
    const bool in_range = rank >= first && rank < first + node_size_;
    if (first < 0 || one_node_ ? !elsewhere : in_range) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace parorch::diagnose
