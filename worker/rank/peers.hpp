// The other ranks, as they are met through the store.
#pragma once

#include <vector>

#include "worker/rank/heartbeat.hpp"

namespace parorch {

/// This process within its group, from torchrun's variables. A node's ranks are consecutive.
struct Seat {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;
  int local_ranks = 1;

  [[nodiscard]] int first_on_node() const { return rank - local_rank; }
};

/// Every rank must make the same calls of all but `put` and `get`.
class Peers final : public Rendezvous {
 public:
  Peers(Link& link, Heartbeat& heartbeat, Seat seat)
      : link_(link), heartbeat_(heartbeat), seat_(seat) {}

  void put(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key) override;
  bool any(const std::string& topic, bool own) override;

  /// What each rank of this node gave, by local rank.
  std::vector<Json> share_on_node(const std::string& topic, const Json& own);
  /// On the first rank, what each gave; on the others, nothing.
  std::vector<Json> gather(const std::string& topic, const Json& own);
  /// This rank's of the first rank's `parts`.
  Json scatter(const std::string& topic, const std::vector<Json>& parts);
  void barrier(const std::string& topic);

 private:
  Json await(const std::string& key, const std::string& where);

  Link& link_;
  Heartbeat& heartbeat_;
  Seat seat_;
};

}  // namespace parorch
