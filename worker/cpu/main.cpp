#include "worker/cpu/backend.hpp"
#include "worker/cpu/libraries.hpp"
#include "worker/rank/worker.hpp"

int main(int argc, char** argv) {
  parorch::cpu::restart_with_library_settings(argv);
  return parorch::worker_main(argc, argv, parorch::cpu::backend_factory());
}
