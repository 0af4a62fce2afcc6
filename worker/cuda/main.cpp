#include "worker/cuda/backend.hpp"
#include "worker/rank/worker.hpp"

int main(int argc, char** argv) {
  return parorch::worker_main(argc, argv, parorch::cuda::backend_factory());
}
