// The fuzzer's seeds, and all that it has found.
#include <doctest/doctest.h>

#include "fuzz/targets.hpp"
#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

TEST_CASE("every parser keeps its promises on the kept inputs") {
  int inputs = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator("tests/data/fuzz")) {
    if (!entry.is_regular_file()) continue;
    INFO(entry.path().string());
    CHECK_NOTHROW(fuzz::try_input(entry.path().parent_path().filename(), read_text(entry)));
    ++inputs;
  }
  CHECK(inputs >= 8);
}

}  // namespace
}  // namespace parorch::test
