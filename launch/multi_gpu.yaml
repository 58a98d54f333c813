# DDP on one machine. Give --num_processes N for N GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
