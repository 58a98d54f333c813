# mte study studies/cls_tokens.yaml data.train=CIFAR_TRAIN --out DIR
title: The auxiliary CLS tokens in six blocks under MoCo v3, on held-out CIFAR-10 training images
recipe: cifar10/mocov3
held_out: 0.2
seeds: [10, 11, 12]
settings:
  backbone: {depth: 6, pool: cls}
  # What the arms change: narrow CLS tokens alone.
  mte: {cls_tokens: 4, pooled_tokens: 0, cls_start_std: 0.02}
  train: {steps: 1200}
  monitor: {every: 0, bank: 5000, queries: 1000}
arms:
  baseline: {mte.enabled: false}
  narrow: {}
  wide: {mte.cls_start_std: 1.0, against: [baseline, narrow]}
  no_residual: {mte.ten_residual: false, against: [baseline, narrow]}
  pooled: {mte: {cls_tokens: 0, pooled_tokens: 6}}
  pooled+narrow: {mte.pooled_tokens: 6, against: [baseline, pooled]}
  pooled+wide:
    mte: {pooled_tokens: 6, cls_start_std: 1.0}
    against: [baseline, pooled, pooled+narrow]
