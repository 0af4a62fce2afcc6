#include "orchestrator/binding/gpu_buses.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "common/base/words.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

struct Card {
  std::string bus, uuid, model;
};

/// In the order of the bus, without those that a cgroup hides.
std::vector<Card> open_cards(const fs::path& root) {
  std::vector<Card> cards;
  std::error_code absent;
  for (const auto& folder : fs::directory_iterator(root / "proc/driver/nvidia/gpus", absent)) {
    Variables facts;
    std::ifstream file(folder.path() / "information");
    for (std::string name, value; std::getline(file >> std::ws, name, ':');) {
      std::getline(file >> std::ws, value);
      facts[name] = value;
    }
    const fs::path device = root / ("dev/nvidia" + facts["Device Minor"]);
    if (access(device.c_str(), R_OK | W_OK) != 0) continue;
    cards.push_back({folder.path().filename(), facts["GPU UUID"], facts["Model"]});
  }
  std::ranges::sort(cards, {}, &Card::bus);
  return cards;
}

}  // namespace

std::vector<std::string> gpu_buses(const Variables& env, const fs::path& root) {
  const std::vector<Card> cards = open_cards(root);
  // CUDA puts the fastest first, which is the bus's order only among equals.
  const auto order = env.find("CUDA_DEVICE_ORDER");
  const bool by_bus =
      (order != env.end() && order->second == "PCI_BUS_ID") ||
      std::ranges::adjacent_find(cards, std::ranges::not_equal_to(), &Card::model) == cards.end();
  std::vector<std::string> handles;
  for (std::size_t i = 0; i < cards.size(); ++i) handles.push_back(std::to_string(i));
  if (const auto list = env.find("CUDA_VISIBLE_DEVICES"); list != env.end())
    handles = split(list->second, ',');

  std::vector<std::string> buses;
  for (const std::string& handle : handles) {
    std::size_t i = 0;
    while (i < cards.size() && !(by_bus && handle == std::to_string(i)) &&
           !cards[i].uuid.starts_with(handle)) {
      ++i;
    }
    if (i == cards.size()) return {};
    buses.push_back(cards[i].bus);
  }
  return buses;
}

}  // namespace parorch
