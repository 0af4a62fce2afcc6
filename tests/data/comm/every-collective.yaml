# Every task has every key, as in DLcomm's examples: an operation where nothing is reduced, a
# payload for the barrier, an empty count, and algorithms that only oneCCL has.
framework        : pytorch
ccl_backend      : ccl
device_type      : gpu
memory_source    : gpu
barrier          : on
extended_logging : off

order_of_run: [allreduce-recursive_doubling, allgather-multi_bcast, reducescatter-ring, broadcast-double_tree, reduce-rabenseifner, alltoall-scatter, alltoallsingle-naive, gather-2d, scatter-direct, barrier-default]

allreduce-recursive_doubling:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: allreduce
    collective_op: min
    scale_up_algorithm: topo
    scale_out_algorithm: recursive_doubling
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: on
    payload:
      dtype: bfloat16
      count:
      buffer_size: 2MB

allgather-multi_bcast:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: allgather
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: multi_bcast
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

reducescatter-ring:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: reducescatter
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: ring
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

broadcast-double_tree:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: broadcast
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: double_tree
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

reduce-rabenseifner:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: reduce
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: rabenseifner
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

alltoall-scatter:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: alltoall
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: scatter
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

alltoallsingle-naive:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: alltoallsingle
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: naive
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

gather-2d:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: gather
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: 2d
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

scatter-direct:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: scatter
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: direct
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB

barrier-default:
  comm_group: across_node
  num_compute_nodes: 512
  num_devices_per_node: 2
  device_ids_per_node: [1,3]
  verify_correctness: on
  collective:
    collective_name: barrier
    collective_op: sum
    scale_up_algorithm: topo
    scale_out_algorithm: default
    iterations: 7
    warmup_iterations: 0
    add_mxm_compute: off
    payload:
      dtype: float32
      count:
      buffer_size: 12KB
