# DeepSpeed ZeRO 3, which shards the moments, the gradients and the student's weights.
# Give --num_processes N for N GPUs; on several machines, also the flags of multi_node.yaml.
# The recipe decides the batch, the precision and the clipping.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
