# DINO, ViT-B/16, 400 epochs
base: imagenet/dino_vits
objective:
  final_teacher_temperature: 0.07
  temperature_warmup: 0.125 # 50 epochs
backbone: {dim: 768, heads: 12}
views: {global_scale: [0.25, 1.0], local_count: 10, local_scale: [0.05, 0.25]}
optimizer:
  lr: 7.5e-4
  warmup: 0.025 # 10 epochs
  clip: 0.3
  freeze: {prototypes: 0.0075} # 3 epochs
train: {epochs: 400, batch_size: 1024}
