// Reads the JSON files that people write or hand over.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "common/base/json.hpp"

namespace parorch {

/// JSON with comments, trailing commas, single quotes, bare keys and Python's words. Throws
/// InputError with `name` and the line; a key given twice is an error, not the last one's win.
/// The NaN and Infinity that Python writes become null.
Json parse_json(const std::string& text, const std::string& name);

/// For what programs exchange: plain JSON, under the same limit of depth. Throws InputError.
Json parse_strict_json(std::string_view text);

/// Results and other data, of up to 4 GB, in UTF-8 or UTF-16.
Json read_json_file(const std::filesystem::path& path);

/// A file of settings, of up to 16 MB. A NaN stays a word, which no number's reader takes.
Json read_settings_file(const std::filesystem::path& path);
inline constexpr int kMostSettingsBytes = 16'000'000;
Json parse_settings(const std::string& text, const std::string& name);

}  // namespace parorch
