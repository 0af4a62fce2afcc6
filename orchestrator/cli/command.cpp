#include "orchestrator/cli/command.hpp"

#include <cstdio>

#include "orchestrator/record/files.hpp"

namespace parorch {

void print(const std::string& text) {
  const bool failed_before = std::ferror(stdout) != 0;
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  if (written || failed_before) return;
  if (errno == EPIPE) return std::clearerr(stdout);
  const WriteError error("standard output", {errno, std::generic_category()});
  std::fprintf(stderr, "parorch: %s\n", error.what());
}

void print_result(const Arguments& arguments, const std::string& json, const std::string& text) {
  if (arguments.has("--json")) std::fputs(text.c_str(), stderr);
  print(arguments.has("--json") ? json : text);
}

}  // namespace parorch
