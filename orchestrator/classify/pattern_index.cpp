#include "orchestrator/classify/pattern_index.hpp"

#include <algorithm>
#include <cstring>
#include <string>

namespace parorch {
namespace {

/// A piece ends at the first '*'.
bool starts_with_piece(std::string_view line, std::string_view piece) {
  for (std::size_t i = 0; i < piece.size() && piece[i] != '*'; ++i) {
    if (i == line.size()) return false;
    if (piece[i] == '#' ? line[i] < '0' || line[i] > '9' : line[i] != piece[i]) return false;
  }
  return true;
}

bool matches_at_start(std::string_view line, std::string_view pattern) {
  if (!starts_with_piece(line, pattern)) return false;
  for (std::size_t star = 0; (star = pattern.find('*')) != std::string_view::npos;) {
    line.remove_prefix(star);
    pattern.remove_prefix(star + 1);
    const std::string_view lead = pattern.substr(0, pattern.find_first_of("*#"));
    std::size_t at = line.find(lead);
    while (at != std::string_view::npos && !starts_with_piece(line.substr(at), pattern))
      at = line.find(lead, at + 1);
    if (at == std::string_view::npos) return false;
    line.remove_prefix(at);
  }
  return true;
}

/// The first eight bytes as one number, with zeros past the end.
std::uint64_t first_word(std::string_view text) {
  std::uint64_t word = 0;
  if (text.size() >= sizeof word) {
    std::memcpy(&word, text.data(), sizeof word);
  } else {
    std::memcpy(&word, text.data(), text.size());
  }
  return word;
}

}  // namespace

std::size_t PatternIndex::slot(const char* three) {
  const auto byte = [three](int i) { return std::size_t{static_cast<unsigned char>(three[i])}; };
  return (byte(0) * 961 + byte(1) * 31 + byte(2)) % kSlots;
}

void PatternIndex::add(std::string_view patterns, std::size_t row) {
  while (!patterns.empty()) {
    const std::string_view text = patterns.substr(0, patterns.find('|'));
    patterns.remove_prefix(std::min(patterns.size(), text.size() + 1));
    const std::string_view body = text.substr(text.front() == '^' ? 1 : 0);
    const std::string_view lead = body.substr(0, body.find_first_of("*#"));
    const Pattern pattern{first_word(lead), first_word(std::string(lead.size(), '\xff')), body,
                          row};
    if (text.front() == '^') {
      anchored_.at(static_cast<unsigned char>(text[1])).push_back(pattern);
    } else {
      used_.at(slot(text.data())) = true;
      slots_.at(slot(text.data())).push_back(pattern);
    }
  }
}

std::optional<std::size_t> PatternIndex::match(std::string_view line) const {
  std::optional<std::size_t> best;
  const auto attempt = [&](const std::vector<Pattern>& patterns, std::string_view rest) {
    const std::uint64_t word = first_word(rest);
    for (const Pattern& pattern : patterns) {
      if ((word & pattern.mask) == pattern.start && (!best || pattern.row < *best) &&
          matches_at_start(rest, pattern.text)) {
        best = pattern.row;
      }
    }
  };
  if (line.size() < 3) return std::nullopt;
  attempt(anchored_.at(static_cast<unsigned char>(line.front())), line);
  for (std::size_t at = 0; at + 3 <= line.size(); ++at) {
    const std::size_t key = slot(line.data() + at);
    if (used_[key]) attempt(slots_[key], line.substr(at));
  }
  return best;
}

}  // namespace parorch
