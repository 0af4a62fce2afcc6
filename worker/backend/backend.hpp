// What the worker asks of a back end. It sees programs and tensors, never models or layouts.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/program/memory_plan.hpp"
#include "common/program/program.hpp"

namespace parorch {

/// Device or host memory ran out.
class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The collective library failed; with `peer_lost`, only because another rank went away.
class CommunicationError : public std::runtime_error {
 public:
  CommunicationError(const std::string& message, bool lost)
      : std::runtime_error(message), peer_lost(lost) {}
  bool peer_lost;
};

/// The group's key-value store. Values are any bytes.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  virtual void put(const std::string& key, const std::string& value) = 0;
  /// Waits until some rank has put the key.
  virtual std::string get(const std::string& key) = 0;
  /// Whether any rank says so. Every rank must ask.
  virtual bool any(const std::string& topic, bool own) = 0;
};

struct BackendOptions {
  int local_rank = 0;
  int local_ranks = 1;
  int nodes = 1;
  int threads = 1;
  bool graph = true;
  bool keep_gradients = true;  ///< Whether `read` may be asked for them after a step.
};

/// The memory that the arena comes from.
struct MemoryPool {
  std::string id;    ///< Equal on the ranks that draw on the same memory.
  std::string name;  ///< For messages: "NVIDIA A40", "host".
  std::int64_t free_bytes = 0;
  std::int64_t total_bytes = 0;
  std::int64_t reserve_bytes = 0;  ///< What this rank's libraries will yet take beside the arena.
  /// What `memory_limit` counts beside the arena: a GPU rank's context and libraries, taken or not.
  std::int64_t context_bytes = 0;
};

struct StepInput {
  std::vector<std::int32_t> tokens;
  op::Schedule schedule;
  StepKinds step_kinds = 0;
};

struct StepResult {
  float loss = 0;
  float grad_squares = 0;
  double ms = 0;
};

struct Position {
  std::int64_t ticks = 0;  ///< Grows while the rank gets work done.
  int waiting_in = -1;     ///< The step's communication that it has entered and not left, or -1.
};

/// Calls come in this order: connect, allocate, then the rest. The program, the plan and the
/// rendezvous outlive the back end. Failures are OutOfMemory, CommunicationError, or any other
/// exception for a crash.
class Backend {
 public:
  virtual ~Backend() = default;

  /// At any time.
  virtual MemoryPool memory() = 0;
  /// At any time, from any thread.
  [[nodiscard]] virtual Position position() const = 0;

  /// Opens the program's groups and sends something over each.
  virtual void connect(const Program& program, Rendezvous& rendezvous) = 0;
  /// Takes the arena, zeroes its persistent part, and prepares the step's operations.
  virtual void allocate(const Program& program, const MemoryPlan& plan) = 0;

  /// These three take the host's tensors too, and first wait for its detached work.
  virtual void write(const Tensor& tensor, const void* host) = 0;
  virtual void read(const Tensor& tensor, void* host) = 0;
  /// Runs instructions one after another, whatever their streams, and waits for them. With part of
  /// `program.step`, every rank must run that step in this way.
  virtual void run(std::span<const Instruction> instructions) = 0;

  /// Queues a step. At most two may be uncollected, and none during write, read or run.
  virtual void launch(const StepInput& input) = 0;
  /// Waits for the oldest queued step.
  virtual StepResult collect() = 0;
  /// When each instruction of a step ran. Where clocks would disturb a step, it trains further
  /// ones on `input` for this. Call it after a step, with none uncollected.
  virtual std::vector<Span> time_step(const StepInput& input) = 0;

  /// For `fault`: asks for more memory than there is; breaks this rank's connections and uses them.
  /// Each throws what the library's failure gives.
  virtual void exhaust_memory() = 0;
  virtual void break_connections() = 0;

  /// Adds `peak_bytes`, `device_bytes`, `attention`, `machine` and `notes` to a protocol::Report.
  virtual void report(Json& figures) = 0;
};

}  // namespace parorch
