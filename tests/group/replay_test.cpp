// The cases of tests/data/failures, acted out by real processes.
#include <doctest/doctest.h>

#include <list>

#include "tests/group/run_group.hpp"

namespace parorch::test {

TEST_CASE("every replayed failure gets its status and rank") {
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator("tests/data/failures")) {
    if (entry.path().extension() == ".json") files.push_back(entry.path());
  }
  REQUIRE(files.size() >= 27);
  // A few at a time: they mostly sleep, and their order of events must survive the start-up.
  constexpr std::size_t kAtOnce = 4;
  for (std::size_t first = 0; first < files.size(); first += kAtOnce) {
    std::list<TempDir> folders;
    std::vector<GroupSpec> specs;
    std::vector<Json> cases;
    for (std::size_t i = first; i < std::min(files.size(), first + kAtOnce); ++i) {
      cases.push_back(Json::parse(read_text(files[i])));
      specs.push_back({.command = {"tests/data/failures/replay.py", files[i]},
                       .ranks = static_cast<int>(cases.back().at("ranks").size()),
                       .timeout_s = 3,
                       .log_dir = folders.emplace_back().path()});
    }
    const std::vector<GroupOutcome> outcomes = run_groups(specs);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const GroupOutcome& outcome = outcomes[i];
      const Json& expect = cases[i].at("expect");
      INFO(cases[i].at("name").get<std::string>(), ": ", outcome.error);
      CHECK(status_name(outcome.status) == expect.at("status").get<std::string>());
      const Failure failure = outcome.failure.value_or(Failure{});
      CHECK((failure.rank ? Json(*failure.rank) : Json()) == expect.at("culprit_rank"));
      CHECK(outcome.survivors.empty());
      if (outcome.status == Status::ok) continue;
      CHECK(!failure.evidence.empty());
      CHECK(!failure.hint.empty());
      CHECK_NOTHROW(Json({outcome.error, failure.evidence}).dump());  // Valid UTF-8.
    }
  }
}

}  // namespace parorch::test
