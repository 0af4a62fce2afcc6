// What `parorch comm` asks of one worker group, and the sizes that follow from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.hpp"
#include "common/collective/elements.hpp"

namespace parorch::comm {

/// In a job, a Benchmark that the ranks run in place of training.
inline constexpr const char* kJobKey = "comm";
/// A rank prints this once all ranks are connected. What the library logs later is of its group.
inline constexpr const char* kGroupMark = "parorch: connecting the group under test";

/// The root is a group's first rank. `sendrecv` sends to the next rank, round a ring.
enum class Collective : std::uint8_t {
  allreduce,
  allgather,
  reducescatter,
  broadcast,
  reduce,
  alltoall,
  alltoallsingle,
  gather,
  scatter,
  barrier,
  sendrecv
};
enum class Reduction : std::uint8_t { sum, prod, max, min, avg };

/// In the order of the enumerations.
const std::vector<std::string>& collective_names();
const std::vector<std::string>& reduction_names();
const std::vector<std::string>& element_names();
const std::string& name_of(Collective collective);
const std::string& name_of(Reduction reduction);
const std::string& name_of(Element element);

bool reduces(Collective collective);
/// Whether no rank can leave it before every rank has entered.
bool synchronises(Collective collective);

using Ranks = std::vector<int>;

/// One collective at one size.
struct Case {
  Collective collective = Collective::allreduce;
  Reduction reduction = Reduction::sum;
  Element element = Element::float32;
  std::int64_t count = 0;  ///< Of each rank's input; for scatter and alltoall, of each peer's part.
  Ranks pair;              ///< If not empty, a sendrecv between these two while the others rest.
  int calls_per_step = 0;  ///< In the training step that it was taken from, if any.
};

/// In elements, on a group of some size.
struct Shape {
  std::int64_t part = 0;  ///< What goes to or comes from one peer.
  std::int64_t input = 0;
  std::int64_t output = 0;
};

/// An input that is split among the ranks is cut to a multiple of their number, as in nccl-tests.
Shape shape_of(const Case& test, int group_size);
/// The size that nccl-tests would print.
std::int64_t total_bytes(const Case& test, int group_size);
/// Bus bandwidth over algorithm bandwidth, by nccl-tests' definition.
double bus_factor(Collective collective, int group_size);

enum class FaultKind : std::uint8_t { slow, wrong, hang, kill };

struct Benchmark {
  std::vector<Ranks> groups;  ///< Siblings: disjoint, and run at the same time.
  std::vector<int> devices;   ///< Each rank's GPU or core on its node; -1 for any core.
  std::vector<Case> cases;
  int warmup = 5;
  int iterations = 20;
  bool verify = true;
  bool line_up = true;  ///< All ranks meet before each iteration.
  bool matmul = false;  ///< A matrix product runs beside each iteration.
  FaultKind fault = FaultKind::slow;
  int fault_rank = -1;  ///< -1 for no fault.
};

/// The figure in which a rank reports a case: {"us": [each iteration], "wrong": why, if it is so},
/// or {"refused": why}.
std::string case_figure(std::size_t index);

void to_json(Json& json, const Benchmark& benchmark);
void from_json(const Json& json, Benchmark& benchmark);

}  // namespace parorch::comm
