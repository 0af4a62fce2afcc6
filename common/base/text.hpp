// Small text helpers for messages and keys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace parorch {

/// "47.7 GB", "512.0 MB": powers of 1,000.
std::string format_bytes(std::int64_t bytes);

/// FNV-1a. Stored ids and initial weights depend on it, so it never changes.
std::uint64_t stable_hash(std::string_view bytes);

/// Its 16 hexadecimal digits.
std::string hash_text(std::string_view bytes);

}  // namespace parorch
