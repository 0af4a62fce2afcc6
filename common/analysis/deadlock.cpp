#include "common/analysis/deadlock.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace parorch {
namespace {

/// What the parties of one communication must agree on.
struct Terms {
  std::string_view kind;
  DType type = DType::fp32;
  std::int64_t count = 0;
  int tag = 0;
  bool operator==(const Terms&) const = default;
};

struct Meeting {
  const Instruction* instruction = nullptr;
  Group group = Group::data;
  Terms terms;
  int sender = -1;  ///< With `receiver`, the two ranks of a message; -1 for a collective.
  int receiver = -1;
};

std::vector<Meeting> meetings_of(const Program& program) {
  std::vector<Meeting> meetings;
  for (const Instruction& instruction : program.step) {
    std::visit(
        [&]<class Body>(const Body& body) {
          if constexpr (requires { body.peer; }) {
            const int peer = program.members(body.group).at(body.peer);
            const bool sends = std::is_same_v<Body, op::Send>;
            meetings.push_back({&instruction,
                                body.group,
                                {"message", body.data.type, body.data.count, body.tag},
                                sends ? program.rank : peer,
                                sends ? peer : program.rank});
          } else if constexpr (requires { body.whole; }) {
            meetings.push_back(
                {&instruction, body.group, {Body::kName, body.whole.type, body.whole.count}});
          } else if constexpr (std::is_same_v<Body, op::SendReceive>) {
            meetings.push_back({&instruction,
                                body.group,
                                {Body::kName, body.from.type, body.from.count, body.distance}});
          } else if constexpr (std::is_same_v<Body, op::AllToAll>) {
            meetings.push_back(
                {&instruction, body.group, {Body::kName, body.from.type, body.from.count}});
          } else if constexpr (op::Communication<Body>) {
            meetings.push_back(
                {&instruction, body.group, {Body::kName, body.data.type, body.data.count}});
          }
        },
        instruction.op);
  }
  return meetings;
}

std::optional<std::string> find_group_mismatch(std::span<const Program> programs) {
  for (const Program& program : programs) {
    for (int g = 0; g < kGroups; ++g) {
      const auto group = static_cast<Group>(g);
      for (const int other : program.members(group)) {
        if (other >= std::ssize(programs) ||
            programs[other].members(group) != program.members(group)) {
          return fmt::format("ranks {} and {} disagree on who is in their {} group", program.rank,
                             other, name_of(group));
        }
      }
    }
  }
  return std::nullopt;
}

class Playback {
 public:
  explicit Playback(std::span<const Program> programs)
      : programs_(programs), done_(programs.size()) {
    for (const Program& program : programs) meetings_.push_back(meetings_of(program));
  }

  std::optional<std::string> play() {
    std::vector<int> moved(programs_.size());
    std::iota(moved.begin(), moved.end(), 0);
    while (!moved.empty()) {
      const int rank = moved.back();
      moved.pop_back();
      const Meeting* own = current(rank);
      if (own == nullptr) continue;
      const std::array pair = {own->sender, own->receiver};
      std::span<const int> parties = pair;
      if (own->sender < 0) parties = programs_[rank].members(own->group);
      if (!std::ranges::all_of(parties, [&](int other) { return attends(other, *own); })) continue;
      for (const int other : parties) {
        if (current(other)->terms != own->terms) {
          return fmt::format("the ranks disagree: {}; {}", state_of(rank), state_of(other));
        }
      }
      for (const int other : parties) ++done_[other];
      moved.insert(moved.end(), parties.begin(), parties.end());
    }
    return stuck_ranks();
  }

 private:
  [[nodiscard]] const Meeting* current(int rank) const {
    return done_[rank] < meetings_[rank].size() ? &meetings_[rank][done_[rank]] : nullptr;
  }

  [[nodiscard]] bool attends(int rank, const Meeting& meeting) const {
    const Meeting* own = current(rank);
    return own != nullptr && own->group == meeting.group && own->sender == meeting.sender &&
           own->receiver == meeting.receiver;
  }

  [[nodiscard]] std::string state_of(int rank) const {
    const Meeting& own = *current(rank);
    return fmt::format("rank {} is at {}, with {} bytes", rank, describe(*own.instruction),
                       own.terms.count * size_of(own.terms.type));
  }

  [[nodiscard]] std::optional<std::string> stuck_ranks() const {
    constexpr int kMostNamed = 8;
    std::string text;
    int stuck = 0;
    for (int rank = 0; rank < std::ssize(programs_); ++rank) {
      if (current(rank) != nullptr && ++stuck <= kMostNamed) text += "; " + state_of(rank);
    }
    if (stuck == 0) return std::nullopt;
    return fmt::format("deadlock of {} of {} ranks{}", stuck, programs_.size(), text);
  }

  std::span<const Program> programs_;
  std::vector<std::vector<Meeting>> meetings_;
  std::vector<std::size_t> done_;
};

}  // namespace

std::optional<std::string> find_deadlock(std::span<const Program> programs) {
  if (auto mismatch = find_group_mismatch(programs)) return mismatch;
  return Playback(programs).play();
}

}  // namespace parorch
