# What long.yaml and long_tuning.yaml share. The settings come from single runs of MoCo v3 without
# MTE, of about five minutes each and scored on held-out images. In that time a width of 128,
# with patches of 8 or 16 pixels, scored lower, and so did stronger colour changes.
# DINO needs a slower teacher than its recipe has, and keeps the recipe's own views.
settings:
  mte.cls_tokens: 4
  backbone: {depth: 6, pool: cls, position: lape}
  views: {size: 24, global_scale: [0.35, 1], jitter: 0.5, grey: 0.1}
  optimizer: {betas: [0.9, 0.98], weight_decay: 0.1, clip: 1}
  train: {compile: true, checkpoint_every: 1000, log_every: 100}
  monitor: {every: 0, bank: 500, queries: 100}
arms:
  baseline: {mte.enabled: false}
  pooled: {mte: {enabled: true, cls_tokens: 0}}
  all: {mte.enabled: true, against: [baseline, pooled]}
