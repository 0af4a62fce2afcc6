// The link between the orchestrator and a keeper: the keeper's standard input and output, which
// srun carries between nodes (see step_lines.hpp). A frame is "@parorch KIND CHANNEL LENGTH\n", the
// payload and "\n". Lines between frames, such as a site's prolog prints, are skipped.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace parorch {

enum class FrameKind : char {
  // From the keeper.
  ready = 'R',      ///< {"host", "socket", "port"}, at once.
  bound = 'B',      ///< Rank CHANNEL's RankBinding as JSON, if binding was asked for.
  out = '1',        ///< Bytes of rank CHANNEL's standard output.
  err = '2',        ///< Likewise its standard error.
  exited = 'X',     ///< {"wait_status", "stopped", "frozen", "oom_kills"}, after its last output.
  stopping = 'S',   ///< What follows may be the ranks' answer to being stopped.
  alive = 'A',      ///< Several times a second.
  signalled = 'T',  ///< The keeper itself got signal CHANNEL.
  trouble = '!',    ///< Text: why the keeper cannot go on. CHANNEL is 1 if the binding is to blame.
  done = 'D',       ///< {"survivors"}, last.
  // To the keeper. The end of its input makes it kill everything at once.
  /// {"command", "env", "ranks": [{"rank", "env"}], "bind", "terminal", "most_ranks"} as CBOR:
  /// words are any bytes. A variable that is null is unset.
  launch = 'L',
  stop = 'K',  ///< {"grace_s", "patience_s"}: until SIGKILL, and until it gives up.
  // Both ways.
  data = 'M',    ///< Bytes of socket connection CHANNEL.
  closed = 'C',  ///< That connection has ended, or is to be ended.
};

struct Frame {
  FrameKind kind = FrameKind::alive;
  int channel = 0;
  std::string_view payload;
};

std::string encode_frame(const Frame& frame);

class FrameReader {
 public:
  /// Calls `on_frame` for each frame that these bytes complete.
  void feed(std::string_view bytes, const std::function<void(const Frame&)>& on_frame);

 private:
  std::string pending_;
};

}  // namespace parorch
