#include "worker/rank/memory_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "common/base/text.hpp"
#include "common/plan/fit.hpp"
#include "worker/host/host_memory.hpp"

namespace parorch {
namespace {

struct Claim {
  int rank = 0;
  std::int64_t arena_bytes = 0;
  MemoryPool pool;
};

std::vector<Claim> gather_claims(Rank& rank, const std::string& topic) {
  const MemoryPool own = rank.backend->memory();
  const Json figures = {rank.plan.arena_bytes, own.id, own.free_bytes,
                        own.reserve_bytes + rank.absent_bytes,
                        own.context_bytes + rank.absent_bytes};
  std::vector<Claim> claims;
  int number = rank.seat.first_on_node();
  for (const Json& given : rank.peers.share_on_node(topic, figures)) {
    const Claim claim{
        number++, given[0], {given[1], own.name, given[2], own.total_bytes, given[3], given[4]}};
    if (claim.pool.id == own.id) claims.push_back(claim);
  }
  return claims;
}

std::string advice(const Rank& rank, std::int64_t room_bytes) {
  // About what NCCL takes for one; a layout with more groups has that much less room.
  constexpr std::int64_t kCommunicatorBytes = 400'000'000;
  const std::int64_t group_bytes =
      rank.config.backend == BackendKind::cuda ? kCommunicatorBytes : 0;
  return fitting_advice(rank.config, rank.model, [&](const Config& /*layout*/, int groups) {
    rank.heartbeat.tick();
    return room_bytes - groups * group_bytes;
  });
}

void check_device(Rank& rank, const std::string& topic) {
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
  // Finding layouts that fit takes a moment, and a rank that left meanwhile would seem the cause.
  const std::string advised = fmt::format("the advice of rank {}", neediest.rank);
  if (neediest.rank != rank.seat.rank) {
    rank.peers.get(advised);
    rank.link.fail({.status = Status::oom,
                    .message = fmt::format("rank {} does not fit", neediest.rank),
                    .victim = true});
  }

  const std::int64_t library_bytes = over_limit ? pool.context_bytes : pool.reserve_bytes;
  std::string message = fmt::format("rank {} needs {}", rank.program.rank,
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
  const std::string hint = advice(rank, room_bytes + rank.absent_bytes);
  rank.peers.put(advised, "");
  rank.link.fail({.status = Status::oom,
                  .message = fmt::format("{} ({})", message,
                                         split_by_kind(rank.plan.kind_bytes, library_bytes)),
                  .hint = hint});
}

void check_host(Rank& rank, const std::string& topic) {
  // For a GPU's libraries; and page tables, which pinning doubles.
  constexpr std::int64_t kLibraryBytes = 500'000'000;
  constexpr std::int64_t kBytesForOneOfTables = 256;
  const Config& config = rank.config;
  const MemoryPlan& plan = rank.plan;
  const std::int64_t beside_bytes = config.backend == BackendKind::cpu
                                        ? plan.arena_bytes + rank.backend->memory().reserve_bytes
                                        : kLibraryBytes;
  const HostMemory host = host_memory();
  const Json figures = {plan.host_bytes + plan.host_bytes / kBytesForOneOfTables + beside_bytes,
                        host.free_bytes};
  std::int64_t needed_bytes = 0;
  std::int64_t free_bytes = host.free_bytes;
  for (const Json& given : rank.peers.share_on_node(topic + " of the host", figures)) {
    needed_bytes += given[0].get<std::int64_t>();
    free_bytes = std::min(free_bytes, given[1].get<std::int64_t>());
  }
  if (needed_bytes <= free_bytes) return;
  const bool copied = config.dp_cp() > 1 && !config.shards();
  const int ranks = rank.seat.local_ranks;
  rank.link.fail(
      {.status = Status::oom,
       .message = fmt::format(
           "with offload, {} {} of host memory; the host{} has {} free of {}",
           ranks > 1 ? fmt::format("this node's {} ranks need", ranks) : "the rank needs",
           format_bytes(needed_bytes), host.cgroup ? "'s cgroup" : "", format_bytes(free_bytes),
           format_bytes(host.total_bytes)),
       .hint = fmt::format("{}, or spread the ranks over more nodes",
                           copied ? "every replica keeps the whole state: add --strategy zero1"
                           : config.shard_group_size() < config.dp_cp()
                               ? "every ZeRO group keeps the whole state: raise --shard-ranks"
                               : "free some of it, ask Slurm for more (--mem)"),
       .shared = ranks > 1});
}

}  // namespace

void check_memory(Rank& rank, const std::string& topic) {
  check_device(rank, topic);
  if (rank.config.offload != Offload::none) check_host(rank, topic);
}

std::string memory_hint(const Rank& rank) {
  try {
    if (const std::int64_t bytes = rank.plan.arena_bytes; bytes > 0) {
      return "look for other work that takes this memory. In a tenth less, " +
             fitting_advice(rank.config, rank.model, [&](const Config& /*layout*/, int /*groups*/) {
               return bytes - bytes / 10;
             });
    }
  } catch (const std::bad_alloc&) {
    return "free some of the host's memory; parorch plan lists layouts that need less";
  }
  return "parorch plan lists layouts that need less";
}

}  // namespace parorch
