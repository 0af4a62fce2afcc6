// Keys that refine a layout, and do nothing in one that lacks what they refine. There they change
// no id, so that a sweep may cross them with any layout.
#pragma once

#include <array>

#include "common/config/config.hpp"

namespace parorch {

struct LayoutOption {
  const char* key;
  const char* idle_when;  ///< Ends the sentence "KEY does nothing …".
  bool (*applies)(const Config&);

  /// What a command makes of a key is its own affair.
  [[nodiscard]] bool acts_in(const Config& config) const {
    return !config.command.empty() || applies(config);
  }
};

inline constexpr std::array kLayoutOptions = {
    LayoutOption{"shard_ranks",
                 "without --strategy zero1, zero2 or zero3, and more ranks to replicate across",
                 [](const Config& c) { return c.shard_group_size() != c.dp_cp(); }},
    LayoutOption{"recompute_layers", "without --recompute full",
                 [](const Config& c) { return c.recompute == Recompute::full; }},
    LayoutOption{"pipeline_schedule", "without --pp 2 or more",
                 [](const Config& c) { return c.pp > 1; }}};

}  // namespace parorch
