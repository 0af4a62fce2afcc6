#include "worker/rank/memory_check.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "common/base/spelling.hpp"
#include "common/base/text.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

struct Claim {
  int rank = 0;
  std::int64_t arena_bytes = 0;
  MemoryPool pool;
};

std::vector<Claim> gather_claims(Rank& rank, const std::string& topic) {
  const MemoryPool own = rank.backend->memory();
  const Json figures = {rank.plan.arena_bytes, own.id, own.free_bytes, own.reserve_bytes,
                        own.context_bytes};
  std::vector<Claim> claims;
  int number = rank.seat.first_on_node();
  for (const Json& given : rank.peers.share_on_node(topic, figures)) {
    const Claim claim{
        number++, given[0], {given[1], own.name, given[2], own.total_bytes, given[3], given[4]}};
    if (claim.pool.id == own.id) claims.push_back(claim);
  }
  return claims;
}

/// "optimizer 79.9 GB, weights 13.3 GB, ...", the largest first.
std::string split_by_kind(const MemoryPlan& plan, std::int64_t library_bytes) {
  std::vector<std::pair<std::int64_t, std::string_view>> parts = {{library_bytes, "libraries"}};
  for (int i = 0; i < kMemoryKinds; ++i) {
    const auto kind = static_cast<MemoryKind>(i);
    parts.emplace_back(plan.kind_bytes.at(i),
                       kind == MemoryKind::optimizer_states ? "optimizer" : name_of(kind));
  }
  std::ranges::sort(parts, std::greater());
  std::vector<std::string> words;
  for (const auto& [bytes, name] : parts) {
    if (bytes > 0) words.push_back(fmt::format("{} {}", name, format_bytes(bytes)));
  }
  return joined(words);
}

/// The fullest stage's; the ranks of a stage are alike.
std::int64_t arena_of(const Config& config, const ModelSpec& model) {
  std::int64_t bytes = 0;
  for (const int rank : {0, config.ranks - 1}) {
    bytes = std::max(bytes, plan_memory(build_step(config, model, rank)).arena_bytes);
  }
  return bytes;
}

/// Tries changes that keep the ranks and the work, one by one and then on top of each other.
std::string advice(const Rank& rank, std::int64_t room_bytes) {
  struct Change {
    const char* flag;
    bool applies;
    void (*apply)(Config&);
  };
  const Config& config = rank.config;
  const std::array changes = {
      Change{"--strategy zero3", config.dp() > 1 && config.strategy != Strategy::zero3,
             [](Config& c) { c.strategy = Strategy::zero3; }},
      Change{"--recompute full", config.recompute == Recompute::none,
             [](Config& c) { c.recompute = Recompute::full; }},
      // Many more microbatches would change the default of grad_dtype, and with it the memory.
      Change{"--micro-batch 1",
             config.micro_batch > 1 && !config.sequence_parallel && config.replica_batch() <= 8,
             [](Config& c) { c.micro_batch = 1; }}};
  std::vector<std::string> fitting;
  const auto try_config = [&](const Config& changed, const std::string& flags) {
    rank.heartbeat.tick();
    const std::int64_t bytes = arena_of(changed, rank.model);
    if (bytes <= room_bytes) fitting.push_back(fmt::format("{} ({})", flags, format_bytes(bytes)));
  };
  Config combined = config;
  std::vector<std::string> flags;
  for (const Change& change : changes) {
    if (!change.applies) continue;
    Config single = config;
    change.apply(single);
    try_config(single, change.flag);
    change.apply(combined);
    flags.emplace_back(change.flag);
    if (fitting.empty() && flags.size() > 1) try_config(combined, joined(flags, " "));
  }
  if (!fitting.empty()) return "fits as: " + joined(fitting);
  return "shard it over more devices: raise --ranks, with --strategy zero3, --tp or --pp";
}

}  // namespace

void check_memory(Rank& rank, const std::string& topic) {
  const std::vector<Claim> claims = gather_claims(rank, topic);
  const Claim& neediest = *std::ranges::max_element(claims, {}, &Claim::arena_bytes);
  const MemoryPool& pool = neediest.pool;
  std::int64_t needed_bytes = 0;
  std::int64_t free_bytes = std::numeric_limits<std::int64_t>::max();
  for (const Claim& claim : claims) {
    needed_bytes += claim.arena_bytes + claim.pool.reserve_bytes;
    free_bytes = std::min(free_bytes, claim.pool.free_bytes);
  }
  const std::int64_t limit_bytes = rank.config.memory_limit_bytes;
  const bool over_limit =
      limit_bytes > 0 && neediest.arena_bytes + pool.context_bytes > limit_bytes;
  if (!over_limit && needed_bytes <= free_bytes) return;
  if (neediest.rank != rank.seat.rank) {
    rank.link.fail({.status = Status::oom,
                    .message = fmt::format("rank {} does not fit", neediest.rank),
                    .victim = true});
  }

  const std::int64_t library_bytes = over_limit ? pool.context_bytes : pool.reserve_bytes;
  std::string message = fmt::format("rank {} needs {}", neediest.rank,
                                    format_bytes(neediest.arena_bytes + library_bytes));
  if (over_limit) {
    message += "; memory_limit is " + format_bytes(limit_bytes);
  } else {
    if (claims.size() > 1) {
      message += fmt::format(", and the {} ranks that share its memory {} together", claims.size(),
                             format_bytes(needed_bytes));
    }
    message += fmt::format("; the {} has {} free of {}", pool.name, format_bytes(free_bytes),
                           format_bytes(pool.total_bytes));
  }
  std::int64_t room_bytes = free_bytes / std::ssize(claims) - pool.reserve_bytes;
  if (limit_bytes > 0) room_bytes = std::min(room_bytes, limit_bytes - pool.context_bytes);
  rank.link.fail(
      {.status = Status::oom,
       .message = fmt::format("{} ({})", message, split_by_kind(rank.plan, library_bytes)),
       .hint = advice(rank, room_bytes)});
}

}  // namespace parorch
