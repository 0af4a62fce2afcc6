// Ranks may print gigabytes, so a line is not tried against every pattern: each position looks up
// the few patterns that begin with its next three characters.
#include <array>
#include <vector>

#include "orchestrator/classify/signatures.hpp"

namespace parorch {
namespace {

struct Pattern {
  std::string_view text;
  const Signature* signature;
};

bool starts_with_piece(std::string_view line, std::string_view piece) {
  if (line.size() < piece.size()) return false;
  for (std::size_t i = 0; i < piece.size(); ++i) {
    if (piece[i] == '#' ? line[i] < '0' || line[i] > '9' : line[i] != piece[i]) return false;
  }
  return true;
}

bool matches_at_start(std::string_view line, std::string_view pattern) {
  for (bool anchored = true;; anchored = false) {
    const std::string_view piece = pattern.substr(0, pattern.find('*'));
    while (!starts_with_piece(line, piece)) {
      if (anchored || line.empty()) return false;
      line.remove_prefix(1);
    }
    if (piece.size() == pattern.size()) return true;
    line.remove_prefix(piece.size());
    pattern.remove_prefix(piece.size() + 1);
  }
}

class Index {
 public:
  Index() {
    for (const Signature& signature : signatures()) {
      for (std::string_view rest = signature.patterns; !rest.empty();) {
        const std::string_view text = rest.substr(0, rest.find('|'));
        rest.remove_prefix(std::min(rest.size(), text.size() + 1));
        if (text.front() == '^') {
          anchored_.push_back({text.substr(1), &signature});
        } else {
          used_.at(slot(text.data())) = true;
          slots_.at(slot(text.data())).push_back({text, &signature});
        }
      }
    }
  }

  [[nodiscard]] const Signature* match(std::string_view line) const {
    const Signature* best = nullptr;
    const auto attempt = [&](const std::vector<Pattern>& patterns, std::string_view rest) {
      for (const Pattern& pattern : patterns) {
        if (pattern.text.front() == rest.front() && (best == nullptr || pattern.signature < best) &&
            matches_at_start(rest, pattern.text)) {
          best = pattern.signature;
        }
      }
    };
    if (line.size() < 3) return nullptr;
    attempt(anchored_, line);
    for (std::size_t at = 0; at + 3 <= line.size(); ++at) {
      const std::size_t key = slot(line.data() + at);
      if (used_[key]) attempt(slots_[key], line.substr(at));
    }
    return best;
  }

 private:
  static constexpr std::size_t kSlots = 4096;

  static std::size_t slot(const char* three) {
    const auto byte = [three](int i) { return std::size_t{static_cast<unsigned char>(three[i])}; };
    return (byte(0) * 961 + byte(1) * 31 + byte(2)) % kSlots;
  }

  std::vector<Pattern> anchored_;
  std::array<bool, kSlots> used_{};  ///< Small enough to stay in the cache.
  std::vector<std::vector<Pattern>> slots_{kSlots};
};

}  // namespace

const Signature* match_signature(std::string_view lower_case_line) {
  static const Index index;
  return index.match(lower_case_line);
}

}  // namespace parorch
