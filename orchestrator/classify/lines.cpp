#include "orchestrator/classify/lines.hpp"

namespace parorch {
namespace {

constexpr std::size_t kMaxLineBytes = 4096;
constexpr std::size_t kOverlapBytes = 256;
constexpr char kEscape = '\033';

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
    } else if (ended) {
      partial_.append(piece);
      flush(sink);
    } else if (partial_.append(piece).size() == kMaxLineBytes) {
      emit(partial_, sink);
      partial_.erase(0, kMaxLineBytes - kOverlapBytes);
    }
    if (ended && room[piece.size()] == '\n') ++line_number_;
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

std::size_t progress_bar_length(std::string_view line) {
  const std::size_t bar = line.find("%|");
  if (bar == std::string_view::npos) return 0;
  const std::size_t end = line.find(']', bar);
  return end == std::string_view::npos ? 0 : end + 1;
}

}  // namespace parorch
