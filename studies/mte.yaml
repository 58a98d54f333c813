# mte study studies/mte.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: MTE on and off, CIFAR-10
settings:
  # All of MTE, with the narrow start that the stored results had.
  mte: {cls_tokens: 4, cls_start_std: 0.02}
  train: {steps: 3000, checkpoint_every: 250}
  monitor: {every: 0, bank: 5000, queries: 1000}
scores: [knn, linear]
# Each side has its best rate in mte_tuning.yaml. The group's is the baseline's, at either length.
groups:
  dino: {recipe: cifar10/dino, optimizer.lr: 1e-3, arms: {mte: {optimizer.lr: 3e-3}}}
  ibot: {recipe: cifar10/ibot, optimizer.lr: 3e-3, arms: {mte: {optimizer.lr: 1e-3}}}
  mocov3: {recipe: cifar10/mocov3, optimizer.lr: 3e-3, arms: {mte: {optimizer.lr: 9e-3}}}
  byol: {recipe: cifar10/byol, optimizer.lr: 3e-3, arms: {mte: {optimizer.lr: 3e-3}}}
  moby: {recipe: cifar10/moby, optimizer.lr: 9e-3, arms: {mte: {optimizer.lr: 9e-3}}}
arms:
  baseline: {mte.enabled: false}
  mte: {mte.enabled: true, against: [baseline, equal_time]}
  equal_time: {mte.enabled: false, time_of: mte}
