// What the collective benchmark asks of a back end: two buffers, the collectives and a clock.
#pragma once

#include <cstddef>
#include <span>

#include "common/collective/benchmark.hpp"
#include "worker/backend/backend.hpp"

namespace parorch {

/// The library cannot do this, and has started nothing. Every rank of the group is told the same.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct InterconnectOptions {
  int rank = 0;
  int nodes = 1;
  int device = -1;  ///< As in comm::Benchmark.
};

/// From the input buffer to the output buffer; a barrier touches neither.
struct Call {
  int group = 0;  ///< As `open` gave it.
  comm::Collective collective = comm::Collective::barrier;
  comm::Reduction reduction = comm::Reduction::sum;
  comm::Element element = comm::Element::float32;
  std::int64_t part = 0;  ///< As in comm::Shape.
  int to = 0, from = 0;   ///< For sendrecv: indices into the group.
};

/// Failures are those of Backend, and Unsupported.
class Interconnect {
 public:
  virtual ~Interconnect() = default;

  /// Every member makes the same call; `name` is the group's alone.
  virtual int open(const std::string& name, const comm::Ranks& members, Rendezvous& rendezvous) = 0;

  /// Gives the buffers at least these sizes. Their contents are lost.
  virtual void reserve(std::int64_t input_bytes, std::int64_t output_bytes) = 0;
  virtual void write_input(std::int64_t offset, std::span<const std::byte> bytes) = 0;
  virtual void read_output(std::int64_t offset, std::span<std::byte> bytes) = 0;
  /// Sets every bit of these bytes, which makes no value that is expected.
  virtual void spoil_output(std::int64_t offset, std::int64_t bytes) = 0;

  /// It may return before the call has run.
  virtual void queue(const Call& call) = 0;
  /// Runs the call after those that are queued and waits for it. Returns the microseconds that it
  /// took, without what `matmul` runs beside it.
  virtual double time_us(const Call& call, bool matmul) = 0;

  /// Adds `machine`, and `nvlink`: the devices that this rank's device reaches so.
  virtual void report(Json& figures) = 0;
};

}  // namespace parorch
