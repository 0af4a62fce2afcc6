// What the parts of a rank's life share.
#pragma once

#include "common/config/config.hpp"
#include "common/model/spec.hpp"
#include "worker/backend/interconnect.hpp"
#include "worker/rank/peers.hpp"

namespace parorch {

struct Rank {
  Seat seat;
  Link& link;
  Heartbeat& heartbeat;
  Peers& peers;
  Json job;
  Config config;
  ModelSpec model;
  Program program;
  MemoryPlan plan;
  std::int64_t absent_bytes =
      0;  ///< What the communicators that a projected rank lacks would take.
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Interconnect> interconnect;  ///< In place of `backend`, for `parorch comm`.
};

}  // namespace parorch
