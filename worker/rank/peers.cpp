#include "worker/rank/peers.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace parorch {
namespace {

std::string key_of(const std::string& topic, int rank) { return fmt::format("{}/{}", topic, rank); }

}  // namespace

// JSON strings hold text, so bytes travel as an array of numbers.
void Peers::put(const std::string& key, const std::string& value) {
  link_.send(protocol::Put{key, std::vector<std::uint8_t>(value.begin(), value.end())});
}

std::string Peers::get(const std::string& key) {
  const auto bytes = await(key, "the rendezvous").get<std::vector<std::uint8_t>>();
  return {bytes.begin(), bytes.end()};
}

bool Peers::any(const std::string& topic, bool own) {
  const std::vector<Json> all = gather(topic, own);
  const bool found = std::ranges::count(all, Json(true)) > 0;
  return scatter("the answer to " + topic, std::vector<Json>(all.size(), Json(found)));
}

std::vector<Json> Peers::share_on_node(const std::string& topic, const Json& own) {
  link_.send(protocol::Put{key_of(topic, seat_.rank), own});
  std::vector<Json> all(seat_.local_ranks);
  for (int i = 0; i < seat_.local_ranks; ++i) {
    all[i] = i == seat_.local_rank ? own : await(key_of(topic, seat_.first_on_node() + i), topic);
  }
  return all;
}

std::vector<Json> Peers::gather(const std::string& topic, const Json& own) {
  if (seat_.rank != 0) {
    link_.send(protocol::Put{key_of(topic, seat_.rank), own});
    return {};
  }
  std::vector<Json> all(1, own);
  for (int rank = 1; rank < seat_.ranks; ++rank) {
    all.push_back(await(key_of(topic, rank), topic));
    link_.send(protocol::Put{key_of(topic, rank), nullptr});  // Or a long run would fill the store.
  }
  return all;
}

Json Peers::scatter(const std::string& topic, const std::vector<Json>& parts) {
  if (seat_.rank != 0) {
    Json part = await(key_of(topic, seat_.rank), topic);
    link_.send(protocol::Put{key_of(topic, seat_.rank), nullptr});
    return part;
  }
  for (int rank = 1; rank < seat_.ranks; ++rank)
    link_.send(protocol::Put{key_of(topic, rank), parts.at(rank)});
  return parts.front();
}

// Through rank 0, so that the messages grow with the ranks and not with their square.
void Peers::barrier(const std::string& topic) {
  if (seat_.rank == 0) {
    for (int rank = 1; rank < seat_.ranks; ++rank) await(key_of(topic, rank), topic);
  }
  link_.send(protocol::Put{key_of(topic, seat_.rank), true});
  if (seat_.rank != 0) await(key_of(topic, 0), topic);
}

Json Peers::await(const std::string& key, const std::string& where) {
  heartbeat_.wait_in(where);
  Json value = link_.get(key);
  heartbeat_.wait_in("");
  heartbeat_.tick();
  return value;
}

}  // namespace parorch
