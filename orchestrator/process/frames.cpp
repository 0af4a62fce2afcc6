#include "orchestrator/process/frames.hpp"

#include <fmt/format.h>

#include <charconv>

namespace parorch {
namespace {

constexpr std::string_view kMark = "@parorch ";
constexpr std::size_t kMaxHeaderBytes = 4096;
constexpr std::size_t kMaxPayloadBytes = std::size_t{64} << 20U;

bool parse_header(std::string_view line, Frame& frame, std::size_t& length) {
  const std::size_t mark = line.rfind(kMark);
  if (mark == std::string_view::npos || line.size() < mark + kMark.size() + 2) return false;
  line.remove_prefix(mark + kMark.size());
  frame.kind = static_cast<FrameKind>(line.front());
  const char* end = line.data() + line.size();
  const char* next = std::from_chars(line.data() + 2, end, frame.channel).ptr;
  return next != end && std::from_chars(next + 1, end, length).ptr == end &&
         length <= kMaxPayloadBytes;
}

}  // namespace

std::string encode_frame(const Frame& frame) {
  std::string bytes = fmt::format("{}{} {} {}\n", kMark, static_cast<char>(frame.kind),
                                  frame.channel, frame.payload.size());
  bytes.reserve(bytes.size() + frame.payload.size() + 1);
  bytes.append(frame.payload).push_back('\n');
  return bytes;
}

void FrameReader::feed(std::string_view bytes, const std::function<void(const Frame&)>& on_frame) {
  pending_.append(bytes);
  std::string_view rest = pending_;
  while (true) {
    const std::size_t newline = rest.find('\n');
    if (newline == std::string_view::npos) {
      if (rest.size() > kMaxHeaderBytes) rest.remove_prefix(rest.size() - kMaxHeaderBytes);
      break;
    }
    Frame frame;
    std::size_t length = 0;
    if (!parse_header(rest.substr(0, newline), frame, length)) {
      rest.remove_prefix(newline + 1);
      continue;
    }
    if (rest.size() < newline + length + 2) break;
    frame.payload = rest.substr(newline + 1, length);
    rest.remove_prefix(newline + length + 2);
    on_frame(frame);
  }
  pending_.erase(0, pending_.size() - rest.size());
}

}  // namespace parorch
