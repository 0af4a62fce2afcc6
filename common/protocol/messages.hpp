// What a rank and the orchestrator say to each other: one JSON object a line, told apart by its
// "type", on the Unix socket that PARORCH_SOCKET names. A rank starts with Hello. A field that is
// left out keeps its default. docs/protocol.md describes the part meant for outside programs.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "common/base/json.hpp"
#include "common/protocol/status.hpp"

namespace parorch::protocol {

inline constexpr const char* kSocketVariable = "PARORCH_SOCKET";
inline constexpr std::size_t kMaxLineBytes = std::size_t{8} << 20U;

struct Hello {
  int rank = 0;
  int world_size = 0;  ///< As the rank sees it; 0 if it does not say.
  /// Empty for the program itself. Parorch's Python hook says "hook" where it measures, and
  /// "supervisor", "stdout" and "stderr" for a rank of an own launcher. After the last two, the
  /// connection carries that stream's bytes.
  std::string role;
};

/// The key under which the store holds the built-in engine's job before any rank starts:
/// {"config": Config, "model": ModelSpec}, and whatever else the command asks of the worker.
inline constexpr const char* kJobKey = "job";

/// Null in the store until a fine-tune is to stop, and then the first step that no rank may launch.
/// A rank says that it is in a step, gets this, and launches at most that step and the next.
inline constexpr const char* kStopKey = "stop before step";

/// In the built-in engine's job: all of the model, of which "model" is a summary.
inline constexpr const char* kModelSpecKey = "model_spec";

/// In a job, asks each rank for a figure of this name: the start and the end of every instruction
/// of one step, in nanoseconds.
inline constexpr const char* kTimelineKey = "timeline";

/// In a projected job: the rank that a group of one stands for, the memory that each of that
/// rank's communicators would take, and NCCL's buffers for NVLS and peers on top of those.
inline constexpr const char* kProjectedRankKey = "projected_rank";
inline constexpr const char* kCommunicatorKey = "communicator_bytes";
inline constexpr const char* kPeerBuffersKey = "peer_buffer_bytes";

/// The group's key-value store, through which ranks find each other. A Get is answered with a Put
/// as soon as some rank has put that key; nothing else is ever sent to a rank.
struct Put {
  std::string key;
  Json value;
};
struct Get {
  std::string key;
};

/// A heartbeat, several a second. The rank is moving while `phase`, `step` or `ticks` change.
struct Progress {
  std::string phase;
  int step = -1;  ///< From 0, warm-up included; -1 before the first.
  std::int64_t ticks = 0;
  bool waiting = false;  ///< For other ranks, in a collective or for the store.
  std::string where;     ///< The operation, such as "all-reduce (data), backward layer 3".
};

/// A finished step. A loss or norm that is not finite travels as the string "nan" or "inf".
struct Step {
  int step = 0;
  std::optional<double> ms;
  std::optional<double> loss;
  std::optional<double> grad_norm;
};

/// Figures for the record; later ones are merged over earlier ones. The built-in engine gives
/// `arena_bytes`, `peak_bytes`, `device_bytes`, `memory` (bytes of weights, gradients,
/// optimizer_states, activations and buffers), `attention`, `machine` and `notes` (sentences).
struct Report {
  Json figures = Json::object();
};

/// The rank's own account of why it is about to exit.
struct Error {
  Status status = Status::crash;
  std::string message;
  std::string hint;
  bool victim = false;  ///< It only lost a peer, so the cause is elsewhere.
  bool shared = false;  ///< Every rank sees the same, so this one is not to blame.
};

/// From the hook: the program has made its steps, and may be ended without harm.
struct Finished {};

/// From a supervisor: its rank has ended, been stopped by a signal, or gone on.
struct WaitStatus {
  int wait_status = 0;
  bool stopped = false;  ///< The launcher had told it to end.
  bool wrapped = false;  ///< The launcher started a script around it, which may go on.
};

using Message = std::variant<Hello, Put, Get, Progress, Step, Report, Error, Finished, WaitStatus>;

/// One line, with its newline. Invalid UTF-8 is replaced.
std::string encode(const Message& message);

/// Nothing if the line is no message of ours.
std::optional<Message> decode(std::string_view line);

}  // namespace parorch::protocol
