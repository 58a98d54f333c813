# DINOv2, ViT-S/16, 125,000 steps (the authors' ImageNet-1k settings)
base: imagenet/dino_vits
objective:
  name: dinov2
  final_teacher_temperature: 0.07
  temperature_warmup: 0.3 # 37,500 steps
backbone: {drop_path: 0.3, layer_scale: 1e-5}
views: {global_scale: [0.32, 1.0], local_scale: [0.05, 0.32]}
optimizer:
  lr: 4e-3 # for another batch, multiply it by the root of batch / 1024
  lr_batch_size: null
  layer_decay: 0.9
  lr_scale: {patch_embedding: 0.2}
  clip_per: model
  freeze: {prototypes: 0.01} # 1,250 steps
teacher: {momentum: 0.992}
train: {steps: 125000, batch_size: 1024}
