// The options of a command that are no config keys, as they were typed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/error.hpp"

namespace parorch {

/// Each reader throws an InputError that starts with the option's name.
struct Options {
  std::map<std::string, std::vector<std::string>> given;  ///< By their first names: "--out".

  /// Whether an option was given, and a switch not set to false.
  [[nodiscard]] bool has(const std::string& name) const { return given.contains(name); }
  /// The last value given.
  [[nodiscard]] std::string text(const std::string& name, const std::string& usual = "") const;
  [[nodiscard]] std::vector<std::string> all(const std::string& name) const;
  [[nodiscard]] int count(const std::string& name, int usual, int least,
                          int most = 1'000'000) const;
  /// Of 1, from "5%" or "5". A bare "0.05" may mean either, and is refused.
  [[nodiscard]] double share(const std::string& name, double usual) const;

  /// What `reader` makes of the option's text, or else of `usual`.
  template <class Reader>
  auto read(const std::string& name, const std::string& usual, const Reader& reader) const {
    return at_place(name, [&] { return reader(text(name, usual)); });
  }
};

}  // namespace parorch
