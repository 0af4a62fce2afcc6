#include "orchestrator/run/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "common/analysis/breakdown.hpp"
#include "common/train/step.hpp"
#include "orchestrator/record/fields.hpp"

namespace parorch {
namespace {

Json naming_event(const char* what, int rank, std::size_t stream, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", stream}, {"args", {{"name", name}}}};
}

void add_rank(Json& events, const Program& program, const std::vector<double>& times_ns,
              double shift_ns) {
  std::array<bool, kStreams> named{};
  for (std::size_t i = 0; i < program.step.size(); ++i) {
    const Instruction& instruction = program.step[i];
    const double start_ns = times_ns[2 * i];
    const double end_ns = times_ns[2 * i + 1];
    if (end_ns <= start_ns || std::holds_alternative<op::Join>(instruction.op)) continue;
    const std::size_t stream = index_of(instruction.stream);
    if (!std::exchange(named.at(stream), true)) {
      events.push_back(naming_event("thread_name", program.rank, stream + 1,
                                    std::string(name_of(instruction.stream))));
    }
    events.push_back({{"ph", "X"},
                      {"name", name_of(instruction.op)},
                      {"cat", name_of(category_of(instruction.op))},
                      {"pid", program.rank},
                      {"tid", stream + 1},
                      {"ts", (start_ns + shift_ns) / 1e3},
                      {"dur", (end_ns - start_ns) / 1e3},
                      {"args", {{"what", describe(instruction)}}}});
  }
}

/// For `compare`. A trace is passed on, so it leaves out `env`, which may hold secrets.
Json setting_of(const TrainingRecord& record) {
  Json setting = {{"config", record.config},
                  {"machine", record.machine},
                  {"gpu", record.gpu.json()},
                  {"timing", record.timing.json()},
                  {"attention", record.attention.json()},
                  {"binding", record.binding.json()},
                  {"telemetry", record.telemetry.json()}};
  setting["config"].erase("env");
  return setting;
}

}  // namespace

Json chrome_trace(const Resolved& run, const std::vector<RankReport>& ranks,
                  const TrainingRecord& record) {
  std::vector<std::vector<double>> times_ns;
  double longest_ns = 0;
  for (const RankReport& rank : ranks) {
    times_ns.push_back(rank.figures.value(protocol::kTimelineKey, std::vector<double>()));
    for (const double ns : times_ns.back()) longest_ns = std::max(longest_ns, ns);
  }
  Json events = Json::array();
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Program program = build_step(run.config, run.model, rank);
    if (times_ns[rank].size() != 2 * program.step.size()) {
      throw std::runtime_error(fmt::format(
          "rank {} sent no timeline of its {} operations; trace a step with fewer microbatches",
          rank, program.step.size()));
    }
    events.push_back(naming_event(
        "process_name", rank, 0,
        fmt::format("rank {} on {} ({})", rank, ranks[rank].host, record.timing.text())));
    add_rank(events, program, times_ns[rank], longest_ns - std::ranges::max(times_ns[rank]));
  }
  return {{"displayTimeUnit", "ms"},
          {"otherData", {{"record", json_text(setting_of(record))}}},
          {"traceEvents", events}};
}

bool is_own_trace(const std::filesystem::path& file) {
  constexpr std::string_view kStart = R"({"displayTimeUnit":"ms",)";
  std::string start(kStart.size(), ' ');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return start == kStart;
}

}  // namespace parorch
