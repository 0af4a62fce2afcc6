// Model FLOPs utilisation, as docs/results.md defines it.
#pragma once

#include <optional>
#include <string>

#include "common/base/numbers.hpp"
#include "common/model/inventory.hpp"

namespace parorch {

/// The data sheet's dense rate, by the name that the driver gives; nothing for a GPU not listed.
std::optional<double> peak_flops(const std::string& gpu_name, DType type);

}  // namespace parorch
