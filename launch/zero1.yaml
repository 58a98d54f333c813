# DeepSpeed ZeRO 1, which shards the optimiser's moments.
# Give --num_processes N for N GPUs; on several machines, also the flags of multi_node.yaml.
# The recipe decides the batch, the precision and the clipping.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
