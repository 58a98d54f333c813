# DINOv2 for trying a set-up in seconds
base: tiny/dino
objective: {name: dinov2, balancing: sinkhorn, separate_patch_head: true}
