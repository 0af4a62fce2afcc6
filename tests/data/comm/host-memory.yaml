ccl_backend   : ccl
device_type   : cpu
memory_source : host

order_of_run: [ Local ,all_ranks]

all_ranks: # runs second

  comm_group: flatview
  num_compute_nodes: 2
  num_devices_per_node: 3
  device_ids_per_node: [200,210,220]
  verify_correctness: on
  collective: {collective_name: allgather, iterations: 2, payload: {buffer_size: 2KB}}

Local:
  comm_group: within_node
  num_compute_nodes: 2
  num_devices_per_node: 3
  device_ids_per_node: [200,210,220]
  verify_correctness: on
  collective: {collective_name: allreduce, iterations: 2, payload: {buffer_size: 2KB}}
