# The older format, with a section for every mode.
framework.  : pytorch   # or another
ccl_backend : xccl
use_profiler: unitrace

collective:
  name: allreduce
  op: prod     # overflows unless the inputs are chosen for it
  scale_up_algorithm: topo
  scale_out_algorithm: ring
  iterations: 2
  payload:
    dtype: float32
    count: 256
    buffer_size: 1024 # bytes

  verify_correctness: on

  comm_group:
    mode: combined  # the two sections after flatview do not count

    flatview: off

    within_node:
      num_compute_nodes: 5
      num_gpus_per_node: 2
      gpu_ids_per_node: [10, 11]

    across_node:
      num_compute_nodes: 7
      num_gpus_per_node: 1
      gpu_ids_per_node: [0]

    combined:
      within_node:
        num_compute_nodes: 3
        num_gpus_per_node: 6
        gpu_ids_per_node: [0, 1, 2, 3, 4, 5]
      across_node:
        num_compute_nodes: 3
        num_gpus_per_node: 2
        gpu_ids_per_node: [2,9]
