# Run on each node with --machine_rank N --main_process_ip HOST. The run folder must be on a shared disk.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
