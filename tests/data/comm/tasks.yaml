framework: jax
ccl_backend: rccl
barrier: on
device_type: gpu

order_of_run: [shards, gradients]

gradients:
  comm_group: across_node
  num_compute_nodes: 16
  num_devices_per_node: 2
  device_ids_per_node: [3, 6]
  verify_correctness: on
  collective:
    collective_name: allreduce
    collective_op: max
    scale_out_algorithm: butterfly
    iterations: 3
    warmup_iterations: 1
    add_mxm_compute: on
    payload:
      dtype: bfloat16
      count:
      buffer_size: 6KB

shards:
  comm_group: within_node
  num_compute_nodes: 16
  num_devices_per_node: 2
  verify_correctness: off
  collective:
    collective_name: scatter
    iterations: 2
    payload: {dtype: int64, count: 100}

never-run:
  comm_group: flatview
  collective: {collective_name: barrier}
