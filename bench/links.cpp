// For bench/links.py: reads lines of JSON, each a profile and a collective, and prints the
// milliseconds that the link model gives for each.
#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/analysis/hardware.hpp"

int main() try {
  using namespace parorch;
  for (std::string line; std::getline(std::cin, line);) {
    const Json row = Json::parse(line);
    const auto* name = std::ranges::find(kExchangeNames, row.at("collective").get<std::string>());
    const Transfer transfer{static_cast<Exchange>(name - kExchangeNames.begin()), row.at("ranks"),
                            row.at("bytes")};
    const int on_node = transfer.ranks / row.at("nodes").get<int>();
    std::cout << load_hardware(row.at("hardware")).links(on_node).transfer_ms(transfer, on_node)
              << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
