# mte study studies/mte_tuning.yaml data.train=CIFAR_TRAIN --out DIR
base: mte.yaml
title: The same three rates for MTE and its baseline, on held-out CIFAR-10 training images
held_out: 0.1
seeds: [10] # none of the final runs'
only: [baseline, mte]
scores: [knn]
grid:
  optimizer.lr: [1e-3, 3e-3, 9e-3]
