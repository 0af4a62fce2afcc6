// The cases of tests/data/failures, acted out by real processes under `parorch exec`.
#include <doctest/doctest.h>

#include <list>

#include "tests/group/run_group.hpp"

namespace parorch::test {
namespace {

struct Replay {
  explicit Replay(const std::string& file)
      : story(Json::parse(read_text(file))),
        parorch({built("parorch"), "exec", "--ranks", std::to_string(story.at("ranks").size()),
                 "--timeout", "3", "--json", "--out", out.path(), "--",
                 "tests/data/failures/replay.py", file}) {}

  void check() {
    const Finished finished = parorch.wait();
    const Json record = finished.json();
    const Json& expect = story.at("expect");
    INFO(story.at("name").dump(), ": ", record.at("error").dump());
    CHECK(record.at("status") == expect.at("status"));
    CHECK(finished.exit_code == (expect.at("status") == "ok" ? 0 : 1));
    const Json& failure = record.at("failure");
    if (failure.is_null()) return;
    CHECK(failure.at("rank") == expect.at("culprit_rank"));
    CHECK(failure.at("host").is_null() == failure.at("rank").is_null());
    CHECK(!failure.at("evidence").empty());
    CHECK(failure.at("hint") != "");
    check_hint(failure.at("hint"), story);
  }

  Json story;
  TempDir out;
  Child parorch;
};

}  // namespace

TEST_CASE("every replayed failure gets its status, rank and hint") {
  // A few at a time: they mostly sleep, and their order of events must survive the start-up.
  constexpr std::size_t kAtOnce = 3;
  std::list<Replay> running;
  int cases = 0;
  for (const auto& entry : std::filesystem::directory_iterator("tests/data/failures")) {
    if (entry.path().extension() != ".json") continue;
    ++cases;
    running.emplace_back(entry.path());
    if (running.size() < kAtOnce) continue;
    running.front().check();
    running.pop_front();
  }
  for (Replay& replay : running) replay.check();
  CHECK(cases >= 40);
}

}  // namespace parorch::test
