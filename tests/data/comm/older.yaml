framework. : jax
use_profiler: vtune

collective:
  name: reducescatter
  op: avg
  iterations: 2
  payload: {dtype: float64, count: 48, buffer_size: 384}
  verify_correctness: on
  comm_group:
    mode: combined
    flatview: off
    combined:
      within_node: {num_compute_nodes: 3, num_gpus_per_node: 4, gpu_ids_per_node: [4, 5, 6, 7]}
      across_node: {num_compute_nodes: 3, num_gpus_per_node: 1, gpu_ids_per_node: [9]}
