# mte study studies/long_tuning.yaml data.train=CIFAR_TRAIN --out DIR
base: _long.yaml
title: The same rates for three arms at the middle length, on held-out CIFAR-10 training images
held_out: 0.1
seeds: [10] # none of the final runs'
scores: [knn, fused]
groups:
  mocov3:
    recipe: cifar10/mocov3
    grid: {optimizer.lr: [1e-3, 3e-3, 9e-3]}
    arms:
      baseline: {train.steps: 4000}
      pooled: {train.steps: 3200}
      all: {train.steps: 2260}
  dino: &dino
    recipe: cifar10/dino
    teacher.momentum: 0.99
    views: {global_scale: [0.5, 1], jitter: 0.8, grey: 0.2}
    grid: {optimizer.lr: [1e-3, 3e-3, 9e-3]}
    arms:
      baseline: {train.steps: 4000}
      pooled: {train.steps: 3300}
      all: {train.steps: 2250}
  # This baseline alone did best at the lowest rate, so it tries one more.
  dino_slower: {<<: *dino, only: [baseline], grid: {optimizer.lr: [3.3e-4]}}
