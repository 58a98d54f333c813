# What adapt_small and distill share: settings chosen from the data, and a verdict at the end.
views:
  size: auto
  preset: auto
  pool: auto
  global_scale: [0.4, 1.0]
  jitter: 0.5
  blur: 0
  solarize: 0
mte: {enabled: false}
optimizer: {lr_batch_size: null, weight_decay: 0.05, warmup: 0.1, freeze_statistics: true}
train: {steps: auto, batch_size: auto, precision: fastest, checkpoint_every: 50, log_every: 10}
monitor: {every: 0, bank: 1500, queries: 1000, use_train: true}
