// Reads text as editors, shells and Windows save it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace parorch {

/// By its byte-order mark, or by the zero bytes beside its first letters.
bool is_utf16(std::string_view bytes);

/// UTF-8 without a byte-order mark, from that or UTF-16.
std::string as_utf8(std::string bytes);

/// The file, or pipe, as UTF-8. Throws InputError, also once it has given more than `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::int64_t most_bytes);

}  // namespace parorch
