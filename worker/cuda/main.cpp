#include "worker/cuda/backend.hpp"

int main(int argc, char** argv) {
  return parorch::worker_main(argc, argv, parorch::cuda::backend_factory());
}
