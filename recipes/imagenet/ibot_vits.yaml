# iBOT, ViT-S/16, 800 epochs
base: imagenet/dino_vits
objective:
  name: ibot
  final_teacher_temperature: 0.07
  temperature_warmup: 0.0375 # 30 epochs
views: {global_scale: [0.25, 1.0], local_count: 10, local_scale: [0.05, 0.25]}
optimizer:
  warmup: 0.0125 # 10 epochs
  freeze: {prototypes: 0.00125} # 1 epoch
train: {epochs: 800, batch_size: 1024}
