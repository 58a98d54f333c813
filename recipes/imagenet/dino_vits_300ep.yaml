# DINO, ViT-S/16, 300 epochs
base: imagenet/dino_vits
objective:
  learn_gain: true
  final_teacher_temperature: 0.07
  temperature_warmup: 0.1 # 30 epochs
optimizer:
  warmup: 0.0333333333 # 10 epochs
  freeze: {prototypes: 0.0033333333} # 1 epoch
train: {epochs: 300, batch_size: 1024}
