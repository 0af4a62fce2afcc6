#include "worker/rank/state.hpp"

#include <fmt/format.h>

#include <set>

#include "common/base/text.hpp"
#include "common/data/safetensors.hpp"
#include "common/finetune/new_folder.hpp"
#include "worker/rank/weights.hpp"

namespace parorch {
namespace {

constexpr std::int64_t kChunk = 1 << 20;

/// A slice, and where this rank has it.
struct Held {
  Slice slice;
  Tensor values, remainder;
  bool lags = false;  ///< The device's weight, which is a window behind its master.
};

std::vector<Held> held_state(const Rank& rank, bool only_masters) {
  std::vector<Held> state;
  for (const ParameterSlice& slice : rank.program.slices) {
    if (slice.frozen) continue;
    const auto add = [&](const char* field, const Placement& place, const Tensor& values) {
      if (values) state.push_back({{field + ("/" + slice.name), place, values.count}, values});
    };
    const Placement& place = slice.placement;
    add("master", place, slice.weight);
    state.back().remainder = slice.remainder;
    if (only_masters) continue;
    add("mean", place, slice.mean);
    add("square", place, slice.square);
    add("pending", place, slice.pending);
    const Placement columns{place.columns, 0, place.column, place.block_columns};
    add("kept", columns, slice.kept);
    add("updates", columns, slice.updates);
    if (rank.config.offload == Offload::zenflow && rank.config.overlap_step && slice.working) {
      add("working", place, slice.working);
      state.back().lags = true;
    }
  }
  return state;
}

/// The first rank gives each slice to that one of its holders which has least to write so far.
std::vector<Held> own_share(Rank& rank, const std::vector<Held>& state, const std::string& topic) {
  Json offers = Json::array();
  for (const Held& held : state)
    offers.push_back({stable_hash(held.slice.stored_name()), held.slice.count});
  const std::vector<Json> all = rank.peers.gather(topic + " offers", offers);
  std::map<std::pair<std::uint64_t, std::int64_t>, std::vector<std::pair<int, int>>> holders;
  for (int holder = 0; holder < std::ssize(all); ++holder) {
    for (int i = 0; i < std::ssize(all[holder]); ++i)
      holders[{all[holder][i][0], all[holder][i][1]}].emplace_back(holder, i);
  }
  std::vector<std::int64_t> loads(all.size());
  std::vector<std::set<int>> shares(all.size());
  for (const auto& [slice, places] : holders) {
    const auto [holder, index] =
        std::ranges::min(places, {}, [&](const auto& place) { return loads[place.first]; });
    loads[holder] += slice.second;
    shares[holder].insert(index);
  }
  std::vector<Held> own;
  for (const int index : rank.peers.scatter(topic + " shares", {shares.begin(), shares.end()}))
    own.push_back(state[index]);
  return own;
}

/// Calls `visit(first, values, remainder, buffer)` for a few megabytes at a time.
template <class Visit>
void in_chunks(Rank& rank, const Held& held, Visit visit) {
  std::vector<float> buffer;
  for (std::int64_t first = 0; first < held.values.count; first += kChunk) {
    const std::int64_t count = std::min(kChunk, held.values.count - first);
    buffer.resize(count);
    visit(first, held.values.slice(first, count), held.remainder.slice(first, count), buffer);
    rank.heartbeat.tick();
  }
}

}  // namespace

void save_state(Rank& rank, const std::filesystem::path& checkpoints, const History& history) {
  const std::string topic = fmt::format("checkpoint {}", history.step);
  rank.backend->run(rank.program.settle);
  const std::vector<Held> own = own_share(rank, held_state(rank, history.finished), topic);
  std::vector<StoredTensor> tensors;
  tensors.reserve(own.size());
  for (const Held& held : own)
    tensors.push_back({held.slice.stored_name(), "F32", {held.slice.count}});

  const std::filesystem::path draft = draft_of(snapshot_folder(checkpoints, history.step));
  std::filesystem::create_directories(draft);
  NewFile file(draft / rank_file_name(rank.seat.rank));
  file.write(safetensors_header(tensors));
  for (const Held& held : own) {
    in_chunks(rank, held,
              [&](std::int64_t /*first*/, const Tensor& values, const Tensor& remainder,
                  std::vector<float>& buffer) {
                read_masters(*rank.backend, values, remainder, buffer);
                file.write_values(buffer);
              });
  }
  file.close();
  const std::vector<Json> checksums = rank.peers.gather(topic, file.checksum());
  if (rank.seat.rank == 0) commit_snapshot(checkpoints, history, checksums);
}

void restore_state(Rank& rank, const Snapshot& snapshot) {
  const std::vector<Held> state = held_state(rank, false);
  for (const bool lagging : {false, true}) {
    for (const Held& held : state) {
      if (held.lags != lagging) continue;
      in_chunks(rank, held,
                [&](std::int64_t first, const Tensor& values, const Tensor& remainder,
                    std::vector<float>& buffer) {
                  snapshot.read(held.slice, first, buffer);
                  write_masters(*rank.backend, values, remainder, buffer);
                });
    }
    if (!lagging) rank.backend->run(rank.program.publish);
  }
}

}  // namespace parorch
