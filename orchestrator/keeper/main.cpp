#include <cstdio>
#include <string_view>

#include "orchestrator/keeper/keeper.hpp"

int main(int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) != "--serve") {
    std::fputs("parorch-keeper is started by parorch, to look after one node's ranks.\n", stderr);
    return 2;
  }
  return parorch::run_keeper();
}
