#include "common/protocol/status.hpp"

#include <algorithm>
#include <array>
#include <cctype>

namespace parorch {
namespace {

constexpr std::array<std::string_view, 7> kStatusNames = {
    "ok", "OOM", "NCCL-crash", "timeout", "crash", "diverged", "invalid"};

}  // namespace

std::string_view status_name(Status status) {
  return kStatusNames.at(static_cast<std::size_t>(status));
}

std::optional<Status> parse_status(std::string_view name) {
  const auto alike = [](unsigned char a, unsigned char b) {
    return std::tolower(a) == std::tolower(b);
  };
  for (std::size_t i = 0; i < kStatusNames.size(); ++i) {
    if (std::ranges::equal(name, kStatusNames.at(i), alike)) return static_cast<Status>(i);
  }
  return std::nullopt;
}

}  // namespace parorch
