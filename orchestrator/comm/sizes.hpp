// Message sizes, in powers of 1,024. The readers throw InputError.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace parorch::comm {

/// "4096" or "1.5MB".
std::int64_t read_size(const std::string& text);

/// Sizes, and ranges LEAST:MOST[:FACTOR], between commas.
std::vector<std::int64_t> read_sizes(const std::string& text);

std::string format_size(std::int64_t bytes);

}  // namespace parorch::comm
