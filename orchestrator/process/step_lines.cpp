#include "orchestrator/process/step_lines.hpp"

#include <algorithm>

namespace parorch {
namespace {

// A line is the mark, the node, a space, one of these two, and a piece.
constexpr std::string_view kNodeMark = "@parorch-node ";
constexpr char kEndsLine = '.';
constexpr char kGoesOn = '+';
constexpr std::size_t kMaxPieceBytes = 720;  // With the longest name of a host, a line still fits.
constexpr std::size_t kMaxPendingBytes = 4096;

}  // namespace

std::string to_step_lines(std::string_view node, std::string_view bytes) {
  std::string lines;
  while (!bytes.empty()) {
    const std::string_view room = bytes.substr(0, kMaxPieceBytes);
    const std::string_view piece = room.substr(0, room.find('\n'));
    const bool ends_line = piece.size() < room.size();
    lines.append(kNodeMark).append(node).append({' ', ends_line ? kEndsLine : kGoesOn});
    lines.append(piece).push_back('\n');
    bytes.remove_prefix(piece.size() + (ends_line ? 1 : 0));
  }
  return lines;
}

void StepLineReader::feed(std::string_view bytes, const Sink& sink) {
  pending_.append(bytes);
  std::string_view rest = pending_;
  for (std::size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;) {
    std::string_view line = rest.substr(0, end + 1);
    rest.remove_prefix(line.size());
    const std::size_t mark = line.find(kNodeMark);
    if (mark == std::string_view::npos) continue;
    line.remove_prefix(mark + kNodeMark.size());
    const std::size_t space = line.find(' ');
    if (space == std::string_view::npos || line.size() < space + 3) continue;
    if (line[space + 1] == kGoesOn) line.remove_suffix(1);
    sink(line.substr(0, space), line.substr(space + 2));
  }
  pending_.erase(0, pending_.size() - std::min(rest.size(), kMaxPendingBytes));
}

}  // namespace parorch
