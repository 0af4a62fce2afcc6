#include "worker/standin/answer.hpp"

#include <algorithm>
#include <map>

namespace parorch::standin {
namespace {

using Kind = Call::Kind;

std::size_t bytes_of(const Call& call) { return call.count * size_of(call.type); }

bool is_message(const Call& call) { return call.kind == Kind::send || call.kind == Kind::receive; }

Write reduced(const Call& call, const void* from, int ranks) {
  Write write{.type = call.type, .from = from, .to = call.to, .bytes = bytes_of(call)};
  switch (call.reduction.kind) {
    case Reduction::Kind::same:
      break;
    case Reduction::Kind::sum:
      write.kind = Write::Kind::scale;
      write.number = ranks * call.reduction.factor;
      write.device_factor = call.reduction.device_factor;
      break;
    case Reduction::Kind::product:
      write.kind = Write::Kind::power;
      write.number = ranks;
      break;
  }
  return write;
}

/// Adds the collective's write, if it has one.
Transfer play_collective(const Call& call, const Group& group, std::vector<Write>& writes) {
  const std::size_t bytes = bytes_of(call);
  const int ranks = group.size();
  const auto whole = static_cast<double>(bytes) * ranks;
  const bool is_root = call.peer == group.index;
  switch (call.kind) {
    case Kind::all_reduce:
      writes.push_back(reduced(call, call.from, ranks));
      return {Exchange::all_reduce, ranks, static_cast<double>(bytes)};
    case Kind::all_gather:
      writes.push_back({.copies = ranks, .from = call.from, .to = call.to, .bytes = bytes});
      return {Exchange::all_gather, ranks, whole};
    case Kind::reduce_scatter:
      writes.push_back(
          reduced(call, static_cast<const char*>(call.from) + group.index * bytes, ranks));
      return {Exchange::reduce_scatter, ranks, whole};
    // A profile has no figures for these two, in which the buffer passes every link of a ring once.
    case Kind::broadcast:
      if (is_root) writes.push_back({.from = call.from, .to = call.to, .bytes = bytes});
      return {Exchange::all_gather, ranks, whole / std::max(ranks - 1, 1)};
    case Kind::reduce:
      if (is_root) writes.push_back(reduced(call, call.from, ranks));
      return {Exchange::reduce_scatter, ranks, whole / std::max(ranks - 1, 1)};
    case Kind::send:
    case Kind::receive:
      break;
  }
  return {};
}

int ranks_on_node(const Group& group, const StandInSettings& settings) {
  return static_cast<int>(std::ranges::count_if(group.ranks, [&](int rank) {
    return rank / settings.node_size == settings.rank / settings.node_size;
  }));
}

/// They pay the latency once, and those of a kind pass as one buffer.
double play_collectives(std::span<const Call> calls, const Group& group,
                        const StandInSettings& settings, std::vector<Write>& writes) {
  const int on_node = ranks_on_node(group, settings);
  std::map<Exchange, double> bytes;
  for (const Call& call : calls) {
    if (is_message(call)) continue;
    const Transfer transfer = play_collective(call, group, writes);
    bytes[transfer.exchange] += transfer.bytes;
  }
  double latency_ms = 0;
  double moving_ms = 0;
  for (const auto& [exchange, total] : bytes) {
    const Transfer transfer{exchange, group.size(), total};
    const double empty_ms = settings.links.transfer_ms({exchange, transfer.ranks}, on_node);
    latency_ms = std::max(latency_ms, empty_ms);
    moving_ms += settings.links.transfer_ms(transfer, on_node) - empty_ms;
  }
  return latency_ms + moving_ms;
}

/// A rank's message to itself gives it away.
bool is_all_to_all(std::span<const Call> calls, const Group& group) {
  return std::ranges::any_of(
      calls, [&](const Call& call) { return call.kind == Kind::send && call.peer == group.index; });
}

/// Both directions, and the links inside and between nodes, work at once.
double messages_ms(std::span<const Call> calls, const Group& group,
                   const StandInSettings& settings) {
  std::map<std::pair<bool, Kind>, double> bytes;
  for (const Call& call : calls) {
    if (!is_message(call) || call.peer == group.index) continue;
    const bool near =
        group.ranks.at(call.peer) / settings.node_size == settings.rank / settings.node_size;
    bytes[{near, call.kind}] += static_cast<double>(bytes_of(call));
  }
  if (is_all_to_all(calls, group)) {
    const auto most = [&](bool near) {
      return std::max(bytes[{near, Kind::send}], bytes[{near, Kind::receive}]);
    };
    return settings.links.all_to_all_ms(most(true), most(false),
                                        nodes_of(group.size(), ranks_on_node(group, settings)));
  }
  double ms = 0;
  for (const auto& [way, total] : bytes)
    ms = std::max(ms, settings.links.transfer_ms({.bytes = total}, way.first ? 2 : 1));
  return ms;
}

/// In an all-to-all each peer returns what it is sent: counts or expert ids that are exchanged
/// first then agree with the data that follows.
void play_receives(std::span<const Call> calls, const Group& group, Answer& result) {
  std::multimap<int, const Call*> sends;
  for (const Call& call : calls) {
    if (call.kind == Kind::send) sends.emplace(call.peer, &call);
  }
  const bool all_to_all = is_all_to_all(calls, group);
  for (const Call& call : calls) {
    if (call.kind != Kind::receive) continue;
    std::size_t returned = 0;
    if (const auto sent = sends.lower_bound(call.peer);
        all_to_all && sent != sends.end() && sent->first == call.peer) {
      returned = std::min(bytes_of(call), bytes_of(*sent->second));
      result.writes.push_back({.from = sent->second->from, .to = call.to, .bytes = returned});
      sends.erase(sent);
    }
    if (is_integer(call.type) && !all_to_all) {
      result.unknown_integers = result.unknown_integers || call.count > 0;
      continue;
    }
    // Not zeros: a device that multiplies zeros draws less power, and so runs faster.
    result.writes.push_back(
        {.kind = is_integer(call.type) ? Write::Kind::zero : Write::Kind::random,
         .type = call.type,
         .to = static_cast<char*>(call.to) + returned,
         .bytes = bytes_of(call) - returned});
  }
}

}  // namespace

std::size_t size_of(Type type) {
  constexpr std::array<std::size_t, kTypes> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes.at(static_cast<std::size_t>(type));
}

Answer answer(std::span<const Call> calls, const Group& group, const StandInSettings& settings) {
  Answer result;
  result.ms =
      play_collectives(calls, group, settings, result.writes) + messages_ms(calls, group, settings);
  play_receives(calls, group, result);
  std::erase_if(result.writes, [&](const Write& write) {
    const bool unchanged = write.from == write.to && write.number == 1 && !write.device_factor;
    return write.bytes == 0 || (group.size() == 1 && unchanged);
  });
  return result;
}

}  // namespace parorch::standin
