# mte study studies/position_tuning.yaml data.train=CIFAR_TRAIN --out DIR
base: position.yaml
title: The same two rates for each position scheme, on held-out CIFAR-10 training images
held_out: 0.1
seeds: [10] # none of the final runs'
scores: [classifier]
shifts: []
sizes: []
grid:
  optimizer.lr: [1e-3, 3e-3]
