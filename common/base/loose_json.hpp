// From JSON as people and Python write it to JSON as a parser takes it.
//
// No packaged parser reads all that docs/input.md promises: JsonCpp, json-c and RapidJSON refuse
// bare keys, YAML has no `//` comments, and none knows typographic quotes. So the text is only
// respelled here, and nlohmann/json does the parsing and finds the mistakes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace parorch {

/// What becomes of a bare NaN, Infinity or -Infinity.
enum class PythonNumbers : std::uint8_t { null, strings };

/// Drops comments and trailing commas, and respells single and typographic quotes, bare keys, True,
/// False and None. Every line keeps its number, and what is no such slip is left for the parser.
std::string plain_json(std::string_view text, PythonNumbers numbers);

/// In plain JSON, the line of the first of `marks` outside strings that follows `skipped` others.
std::size_t line_of_mark(std::string_view json, std::string_view marks, std::size_t skipped);

}  // namespace parorch
