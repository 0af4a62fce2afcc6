// main() of every test program: doctest's own, plus skips decided while a case runs.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

struct Counts {
  int skips = 0;
  int assertions = 0;
};

Counts& counts() {
  static Counts shared;
  return shared;
}

/// doctest tells its totals only to reporters.
class CountingReporter : public doctest::ConsoleReporter {
 public:
  using ConsoleReporter::ConsoleReporter;

  void test_run_end(const doctest::TestRunStats& stats) override {
    counts().assertions = stats.numAsserts;
    ConsoleReporter::test_run_end(stats);
  }
};

}  // namespace

void skip(const std::string& reason) {
  std::cout << "SKIPPED " << doctest::getContextOptions()->currentTest->m_name << ": " << reason
            << std::endl;
  ++counts().skips;
}

}  // namespace parorch::test

int main(int argc, char** argv) {
  using namespace parorch::test;
  constexpr int kAllSkipped = 77;
  doctest::registerReporter<CountingReporter>("counting", 0, true);
  doctest::Context context;
  context.addFilter("reporters", "counting");
  context.applyCommandLine(argc, argv);
  const int result = context.run();
  return result == 0 && counts().skips > 0 && counts().assertions == 0 ? kAllSkipped : result;
}
