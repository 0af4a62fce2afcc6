// What the fuzzer tries on each of our parsers. Bad input may only give an InputError, which a
// target swallows; any other exception, like a broken promise of the parser's, is a finding.
#pragma once

#include <string>
#include <string_view>

namespace parorch::fuzz {

/// `name` is that of a folder in tests/data/fuzz. Throws std::out_of_range for any other.
void try_input(const std::string& name, std::string_view input);

}  // namespace parorch::fuzz
