#include "worker/rank/worker.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/analysis/stand_ins.hpp"
#include "common/finetune/recipe.hpp"
#include "common/plan/fit.hpp"
#include "common/protocol/digest.hpp"
#include "common/train/step.hpp"
#include "worker/rank/benchmark.hpp"
#include "worker/rank/binding.hpp"
#include "worker/rank/finetune.hpp"
#include "worker/rank/memory_check.hpp"
#include "worker/rank/steps.hpp"
#include "worker/rank/weights.hpp"

namespace parorch {
namespace {

int number_from(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) throw std::runtime_error(fmt::format("{} is not set", variable));
  return std::stoi(text);
}

const char* fabric_hint(const Config& config) {
  if (config.backend == BackendKind::cpu) {
    return "check the network between the ranks; --env GLOO_SOCKET_IFNAME=NAME picks the interface";
  }
  return "rerun with --env NCCL_DEBUG=INFO; if NCCL_P2P_DISABLE=1 helps, PCIe peer-to-peer is "
         "broken (ACS or the IOMMU); between nodes, try NCCL_IB_DISABLE=1 and NCCL_SOCKET_IFNAME";
}

void report_plan(Rank& rank) {
  const Json memory = bytes_by_kind(rank.plan.kind_bytes);
  rank.link.send(protocol::Report{{{"arena_bytes", rank.plan.arena_bytes}, {"memory", memory}}});
}

void report_backend(Rank& rank) {
  protocol::Report report;
  rank.backend->report(report.figures);
  rank.link.send(report);
}

/// A broken fabric most often hangs without a word, and here is where that first shows.
void begin_connecting(Rank& rank) {
  constexpr std::chrono::seconds kShortestDeadline{30};
  rank.peers.barrier("the start");
  rank.heartbeat.enter("connect");
  if (rank.config.stall_timeout_s > 0 && rank.seat.ranks > 1) {
    const auto limit = std::max(
        kShortestDeadline, std::chrono::seconds(std::llround(rank.config.stall_timeout_s / 2)));
    rank.heartbeat.set_deadline(
        limit, {.status = Status::nccl_crash,
                .message = fmt::format("every rank started, but their first collective did not end "
                                       "in {} s (a larger --stall-timeout waits longer)",
                                       limit.count()),
                .hint = fabric_hint(rank.config),
                .shared = true});
  }
}

void benchmark(Rank& rank, const BackendFactory& factory) {
  const auto asked = rank.job.at(comm::kJobKey).get<comm::Benchmark>();
  rank.interconnect = factory.create_interconnect(
      {rank.seat.rank, rank.config.nodes, asked.devices.at(rank.seat.rank)});
  begin_connecting(rank);
  run_benchmark(rank, asked, *rank.interconnect);
  rank.peers.barrier("the end");
}

void live(Rank& rank, const BackendFactory& factory) {
  const Seat& seat = rank.seat;
  rank.job = rank.link.get(protocol::kJobKey);
  rank.job.at("config").get_to(rank.config);
  if (rank.job.contains(comm::kJobKey)) return benchmark(rank, factory);
  rank.model = spec_from_json(rank.job.at(protocol::kModelSpecKey));
  const bool finetuning = rank.job.contains(kFinetuneKey);
  rank.config.masked_loss = finetuning;
  if (finetuning)
    rank.config.isolate_records = rank.job[kFinetuneKey].get<Recipe>().isolate_records;
  rank.program =
      build_step(rank.config, rank.model, rank.job.value(protocol::kProjectedRankKey, seat.rank));
  rank.plan = plan_memory(rank.program);
  if (rank.job.contains(protocol::kProjectedRankKey)) {
    rank.absent_bytes =
        group_count(rank.program) * rank.job.at(protocol::kCommunicatorKey).get<std::int64_t>() +
        rank.job.value(protocol::kPeerBuffersKey, std::int64_t{0});
    // On a GPU the stand-in for NCCL answers the program as it is.
    if (rank.config.backend == BackendKind::cpu) isolate(rank.program);
  }
  report_plan(rank);
  rank.heartbeat.tick();
  rank.backend = factory.create({seat.local_rank, seat.local_ranks, rank.config.nodes,
                                 bound_threads(rank.config.threads), rank.config.graph,
                                 rank.job.contains(protocol::kDigestsKey)});
  rank.heartbeat.watch(*rank.backend, rank.program);

  // The first check spares a hopeless config the wait; the second counts the libraries' buffers.
  rank.heartbeat.enter("plan");
  check_memory(rank, "the first memory check");
  begin_connecting(rank);
  {
    const LaunchingThread narrowed;
    rank.backend->connect(rank.program, rank.peers);
  }
  rank.heartbeat.enter("allocate");
  check_memory(rank, "the second memory check");
  rank.backend->allocate(rank.program, rank.plan);
  report_backend(rank);

  rank.heartbeat.enter("load");
  if (finetuning) {
    run_finetune(rank);
  } else {
    load_weights(rank);
    run_steps(rank);
  }
  report_backend(rank);
  // A rank that left now would look like a lost peer to one that is still receiving.
  rank.peers.barrier("the end");
}

[[noreturn]] void run_rank(const char* socket_path, const BackendFactory& factory) {
  const Seat seat{number_from("RANK"), number_from("WORLD_SIZE"), number_from("LOCAL_RANK"),
                  number_from("LOCAL_WORLD_SIZE")};
  Link link(socket_path, seat.rank);
  Heartbeat heartbeat(link);
  Peers peers(link, heartbeat, seat);
  Rank rank{seat, link, heartbeat, peers};
  try {
    live(rank, factory);
  } catch (const OutOfMemory& error) {
    link.fail({Status::oom, error.what(), memory_hint(rank)});
  } catch (const std::bad_alloc&) {
    link.fail({Status::oom, "the host refused an allocation", memory_hint(rank)});
  } catch (const CommunicationError& error) {
    link.fail({Status::nccl_crash, error.what(), fabric_hint(rank.config), error.peer_lost});
  } catch (const std::exception& error) {
    link.fail({Status::crash, error.what()});
  }
  // The system frees everything sooner than the libraries' destructors would, and cannot hang.
  std::fflush(nullptr);
  _exit(0);
}

}  // namespace

int worker_main(int argc, char** argv, const BackendFactory& factory) {
  try {
    if (argc == 2 && std::string_view(argv[1]) == "--describe") {
      std::puts(factory.describe().dump().c_str());
      return 0;
    }
    const char* socket_path = std::getenv(protocol::kSocketVariable);
    if (argc != 1 || socket_path == nullptr) {
      std::fputs("parorch starts this program as one rank of a group; see `parorch --help`\n",
                 stderr);
      return 2;
    }
    std::signal(SIGPIPE, SIG_IGN);
    std::setvbuf(stdout, nullptr, _IOLBF, 0);  // NCCL logs there, and never flushes.
    run_rank(socket_path, factory);
  } catch (const std::exception& error) {
    std::fputs(fmt::format("{}\n", error.what()).c_str(), stderr);
    return 1;
  }
}

}  // namespace parorch
