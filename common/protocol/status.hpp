// How a config ended.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace parorch {

enum class Status : std::uint8_t { ok, oom, nccl_crash, timeout, crash, diverged, invalid };

/// As records spell it: "ok", "OOM", "NCCL-crash".
std::string_view status_name(Status status);

/// In any letter case.
std::optional<Status> parse_status(std::string_view name);

}  // namespace parorch
