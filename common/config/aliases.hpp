// The field's usual words for keys and values. Input is translated, so no record or id has them.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "common/base/json.hpp"

namespace parorch {

/// For `ranks`. Older sweeps may have it in `params`, where it stays valid.
inline constexpr const char* kGpusAlias = "gpus";

/// Each with the strategy that it stands for.
inline constexpr std::array<std::pair<const char*, const char*>, 2> kStrategyAliases = {
    {{"ddp", "zero0"}, {"fsdp", "zero3"}}};

/// Whether the key takes "4k" for 4,096.
bool takes_k_suffix(const std::string& key);

/// What a value of that key stands for; the value itself if it is no alias.
Json without_alias(const std::string& key, const Json& value);

}  // namespace parorch
