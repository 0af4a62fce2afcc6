// What the orchestrator tells the stand-in for NCCL, in one environment variable.
#pragma once

#include <locale>
#include <optional>
#include <sstream>
#include <string>

#include "common/analysis/links.hpp"

namespace parorch {

inline constexpr const char* kStandInVariable = "PARORCH_STANDIN";

struct StandInSettings {
  int rank = 0;
  int ranks = 1;
  int node_size = 1;  ///< So many neighbouring ranks have a node in common.
  Links links;

  [[nodiscard]] std::string text() const {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    out.precision(17);
    each_number(*this, [&](auto number) { out << number << ' '; });
    return out.str();
  }

  static std::optional<StandInSettings> parse(const std::string& text) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    StandInSettings settings;
    each_number(settings, [&](auto& number) { in >> number; });
    return in ? std::optional(settings) : std::nullopt;
  }

 private:
  template <class Settings, class Visit>
  static void each_number(Settings& settings, const Visit& visit) {
    for (auto* number : {&settings.rank, &settings.ranks, &settings.node_size}) visit(*number);
    for (auto* fabric : {&settings.links.inside_node, &settings.links.between_nodes}) {
      for (auto& wire : *fabric) {
        visit(wire.latency_us);
        visit(wire.gb_per_s);
      }
    }
    auto& nccl = settings.links.nccl;
    for (auto* number : {&nccl.ramp_us, &nccl.nvls_gb_per_s, &nccl.network_step_us,
                         &nccl.full_rate_nodes, &nccl.loss_per_doubling}) {
      visit(*number);
    }
  }
};

}  // namespace parorch
