// Reads the JSON files that people write or hand over.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/base/json.hpp"

namespace parorch {

/// Takes comments, a byte-order mark, and the NaN and Infinity that Python writes (as null). Throws
/// InputError with the file, line and column; a key given twice is an error, not the last one's
/// win.
Json read_json_file(const std::filesystem::path& path);

enum class PythonNumbers : std::uint8_t { null, strings };

/// Valid JSON in place of the bare NaN, Infinity and -Infinity that Python writes.
std::string without_python_numbers(std::string text, PythonNumbers as);

}  // namespace parorch
