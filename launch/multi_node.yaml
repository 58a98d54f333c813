# DDP on several machines. Start it on each, with that machine's --machine_rank, the first one's
# address as --main_process_ip, and --num_machines and --num_processes (the GPUs of all machines).
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
