# mte study studies/deep_tuning.yaml data.train=CIFAR_TRAIN --out DIR
base: deep.yaml
title: The same rates for MTE and its baseline in six blocks, on held-out CIFAR-10 training images
held_out: 0.1
seeds: [10] # none of the final runs'
only: [baseline, mte]
scores: [knn]
grid:
  optimizer.lr: [1e-3, 3e-3, 9e-3, 2.7e-2]
groups:
  dino: {grid: {optimizer.lr: [3.3e-4, 1e-3, 3e-3, 9e-3]}} # it needs lower rates than the others
