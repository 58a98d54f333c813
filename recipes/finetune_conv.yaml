# What `mte eval finetune` runs for a convolutional network
base: finetune_small
views: {global_scale: [0.6, 1]}
optimizer: {lr: 1e-3, lr_batch_size: null, lr_scale: {heads: 5}, layer_decay: 1, freeze_statistics: true}
train: {epochs: 16, batch_size: 128}
