// Tells by its first bytes what a file is, so that a refusal can name it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace parorch {

/// To follow "FILE is": "a parquet file", "compressed with gzip; unpack it with gunzip". Nothing
/// for UTF-8 or UTF-16 text, and for bytes that do not say what they are.
std::optional<std::string> binary_kind(std::string_view bytes);

}  // namespace parorch
