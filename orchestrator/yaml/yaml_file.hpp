// YAML within the limits of docs/input.md. Everything here throws InputError, with file and line.
#pragma once

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <string>

#include "common/base/json.hpp"

namespace parorch {

inline constexpr std::int64_t kMostYamlBytes = 256'000;

/// The one document in the text of `file`.
YAML::Node parse_yaml(const std::string& text, const std::string& file);

/// With aliases and merge keys written out. Every scalar but null stays the text that was written,
/// so that 1.10 or `no` reach a command as they are.
Json yaml_as_json(const std::string& text, const std::string& file);

}  // namespace parorch
