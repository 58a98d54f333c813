# What `mte eval finetune` runs on images of up to 64 pixels: a short run with mild augmentation
base: finetune
backbone: {drop_path: 0}
views: {global_scale: [0.7, 1], randaugment: 0, cutmix: 0, erasing: 0}
optimizer: {lr: 2e-3, lr_batch_size: 128}
train: {epochs: 10, batch_size: 128}
