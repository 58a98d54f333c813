# One GPU, or the CPU. The same as running `mte` with no launcher.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
