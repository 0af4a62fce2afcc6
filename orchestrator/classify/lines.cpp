#include "orchestrator/classify/lines.hpp"

#include <algorithm>
#include <array>

namespace parorch {
namespace {

constexpr std::size_t kMaxLineBytes = 4096;
constexpr std::size_t kOverlapBytes = 256;
constexpr char kEscape = '\033';

bool is_letter(char c) { return c >= 'a' && c <= 'z'; }

/// Such losses are nan or inf in healthy runs: an empty validation split, a best that is not set.
bool follows_other_word(std::string_view before) {
  constexpr std::array<std::string_view, 7> kWords = {"val",  "valid", "validation", "test",
                                                      "best", "min",   "evaluation"};
  if (!before.empty() && !is_letter(before.back())) before.remove_suffix(1);
  return std::ranges::any_of(kWords, [&](auto word) { return before.ends_with(word); });
}

LossReading read_value(std::string_view text) {
  const auto skip = [&](std::string_view prefix) {
    if (text.starts_with(prefix)) text.remove_prefix(prefix.size());
  };
  skip(" is");
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t:='\"")));
  skip("tensor(");
  skip("-");
  if (text.empty()) return LossReading::none;
  if (text.front() >= '0' && text.front() <= '9') return LossReading::finite;
  const auto length = std::ranges::find_if_not(text, is_letter) - text.begin();
  const std::string_view word = text.substr(0, static_cast<std::size_t>(length));
  return word == "nan" || word == "inf" || word == "infinity" ? LossReading::not_finite
                                                              : LossReading::none;
}

}  // namespace

void LineSplitter::feed(std::string_view bytes, const Sink& sink) {
  while (!bytes.empty()) {
    const std::string_view room = bytes.substr(0, kMaxLineBytes - partial_.size());
    std::string_view piece = room.substr(0, room.find('\n'));
    piece = piece.substr(0, piece.find('\r'));
    const bool ended = piece.size() < room.size();
    bytes.remove_prefix(piece.size() + (ended ? 1 : 0));
    if (ended && partial_.empty()) {
      emit(piece, sink);
      continue;
    }
    partial_.append(piece);
    if (ended) {
      flush(sink);
    } else if (partial_.size() == kMaxLineBytes) {
      emit(partial_, sink);
      partial_.erase(0, kMaxLineBytes - kOverlapBytes);
    }
  }
}

void LineSplitter::flush(const Sink& sink) {
  emit(partial_, sink);
  partial_.clear();
}

void LineSplitter::emit(std::string_view line, const Sink& sink) {
  if (line.empty()) return;
  if (line.find(kEscape) == std::string_view::npos) return sink(line);
  plain_.clear();
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] != kEscape) {
      plain_.push_back(line[at]);
    } else if (++at < line.size() && line[at] == '[') {
      // Its parameters run up to a final byte from '@' to '~'.
      while (++at < line.size() && (line[at] < '@' || line[at] > '~')) {
      }
    }
  }
  sink(plain_);
}

LossReading read_loss(std::string_view lower_case_line) {
  constexpr std::string_view kWord = "loss";
  LossReading reading = LossReading::none;
  for (std::size_t at = lower_case_line.find(kWord); at != std::string_view::npos;
       at = lower_case_line.find(kWord, at + 1)) {
    if (follows_other_word(lower_case_line.substr(0, at))) continue;
    reading = std::max(reading, read_value(lower_case_line.substr(at + kWord.size())));
  }
  return reading;
}

}  // namespace parorch
