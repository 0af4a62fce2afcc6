// main() of every test program: doctest's own, plus skips decided while a case runs.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

#include "tests/support/harness.hpp"

namespace parorch::test {
namespace {

int& skipped_cases() {
  static int count = 0;
  return count;
}

}  // namespace

void skip(const std::string& reason) {
  std::cout << "SKIPPED " << doctest::getContextOptions()->currentTest->m_name << ": " << reason
            << std::endl;
  ++skipped_cases();
}

}  // namespace parorch::test

int main(int argc, char** argv) {
  constexpr int kAllSkipped = 77;
  doctest::Context context(argc, argv);  // It owns the counts that are read below.
  const int result = context.run();
  const bool nothing_tried =
      parorch::test::skipped_cases() > 0 && doctest::detail::g_cs->numAsserts == 0;
  return result == 0 && nothing_tried ? kAllSkipped : result;
}
