#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "orchestrator/keeper/keeper.hpp"

int main(int argc, char** argv) {
  const std::string_view mode = argc == 2 ? argv[1] : "";
  const char* node = mode == "--serve-in-step" ? std::getenv("SLURMD_NODENAME") : "";
  if (node == nullptr || (mode != "--serve" && mode != "--serve-in-step")) {
    std::fputs("parorch-keeper is started by parorch, to look after one node's ranks.\n", stderr);
    return 2;
  }
  return parorch::run_keeper(node);
}
