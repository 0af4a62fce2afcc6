// Reads text as editors, shells and Windows save it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace parorch {

bool has_utf16_mark(std::string_view bytes);

/// UTF-8 without a byte-order mark, from UTF-8 or from UTF-16 that has its mark. Throws InputError
/// with `name`.
std::string as_utf8(std::string bytes, const std::string& name);

/// The length of the character that starts `text`; 0 if that is not valid UTF-8.
std::size_t utf8_character_bytes(std::string_view text);

/// The file, or pipe, as UTF-8. Throws InputError, also once it has given more than `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::int64_t most_bytes);

}  // namespace parorch
