# mte study studies/mte.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: MTE on and off, CIFAR-10
settings:
  train: {steps: 3000, checkpoint_every: 250}
  monitor: {every: 0, bank: 5000, queries: 1000}
scores: [knn, linear]
# Where mte_tuning.yaml prefers another rate than the recipe's, give it by arm:
#   dino: {recipe: cifar10/dino, arms: {mte: {optimizer.lr: 1e-3}}}
# `baseline` and `equal_time` must keep the same settings.
groups:
  dino: {recipe: cifar10/dino}
  ibot: {recipe: cifar10/ibot}
  mocov3: {recipe: cifar10/mocov3}
  byol: {recipe: cifar10/byol}
  moby: {recipe: cifar10/moby}
arms:
  baseline: {mte.enabled: false}
  mte: {mte.enabled: true, against: [baseline, equal_time]}
  equal_time: {mte.enabled: false, time_of: mte}
