// Names the JSON type without the cost of its definition; sources add <nlohmann/json.hpp>.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace parorch {

/// Keeps keys in the order written, so that records read well.
using Json = nlohmann::ordered_json;

}  // namespace parorch
