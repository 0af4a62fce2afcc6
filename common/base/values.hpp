// Readers of a key's value. Each takes the JSON of a sweep file and the text of a flag alike, and
// throws an InputError that says what the value must be.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/base/json.hpp"

namespace parorch {

/// A string as it is, anything else as JSON.
std::string plain_text(const Json& value);

std::uint64_t read_integer(const Json& value, std::uint64_t least, std::uint64_t most);
double read_number(const Json& value, double least);
bool read_boolean(const Json& value);
std::string read_text(const Json& value);

/// The index of the value among `choices`, whatever its letter case, hyphens and spaces.
std::size_t read_choice(const Json& value, const std::vector<std::string>& choices);

/// Bytes, or a size such as "45GB" or "1.5GiB".
std::int64_t read_bytes(const Json& value);

/// An object of plain values, or "NAME=VALUE", or a list of those.
std::map<std::string, std::string> read_assignments(const Json& value);

/// A program and its arguments: a list, the JSON text of one, or a single word.
std::vector<std::string> read_words(const Json& value);

}  // namespace parorch
