#include "common/base/text.hpp"

#include <fmt/format.h>

namespace parorch {

std::string format_bytes(std::int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e18) return fmt::format("{:.1f} EB", value / 1e18);
  if (value >= 1e15) return fmt::format("{:.1f} PB", value / 1e15);
  if (value >= 1e12) return fmt::format("{:.1f} TB", value / 1e12);
  if (value >= 1e9) return fmt::format("{:.1f} GB", value / 1e9);
  if (value >= 1e6) return fmt::format("{:.1f} MB", value / 1e6);
  if (value >= 1e3) return fmt::format("{:.1f} kB", value / 1e3);
  return fmt::format("{} B", bytes);
}

std::uint64_t stable_hash(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3ULL;
  return hash;
}

std::string hash_text(std::string_view bytes) { return fmt::format("{:016x}", stable_hash(bytes)); }

}  // namespace parorch
