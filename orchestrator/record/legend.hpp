// What the tables' headings and abbreviations mean, in the same words wherever they show.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace parorch {

class Legend {
 public:
  /// A heading that needs no explaining adds nothing.
  void add(std::string_view heading);

  /// The abbreviations in a cell, such as "zero1_tp2_pp4" or "rc7 sp".
  void add_words_of(std::string_view cell);

  /// One sentence; empty if nothing was added.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string terminal_text() const;

 private:
  std::set<std::size_t> terms_;
};

}  // namespace parorch
