# mte study studies/baselines_tuning.yaml data.train=CIFAR_TRAIN --out DIR
title: LeJEPA and VICReg tuned alike with and without MTE, on held-out CIFAR-10 training images
settings:
  mte.cls_tokens: 4
  train: {steps: 400}
  monitor: {every: 0, bank: 500, queries: 100}
held_out: 0.1
seeds: [10] # none of the final runs'
scores: [knn]
grid:
  optimizer.lr: [3e-3]
groups:
  lejepa:
    recipe: cifar10/lejepa
    objective: {output_dim: 16, sigreg_weight: 0.05}
    grid: {optimizer.lr: [3e-3, 9e-3]}
  vicreg:
    recipe: cifar10/vicreg
    objective: {covariance_weight: 1}
  lejepa_wide:
    recipe: cifar10/lejepa
    objective: {output_dim: 64, sigreg_weight: 0.05}
  vicreg_spread:
    recipe: cifar10/vicreg
    objective: {covariance_weight: 10}
  lejepa_spread:
    recipe: cifar10/lejepa
    objective: {output_dim: 16, sigreg_weight: 0.2}
  lejepa_mild:
    recipe: cifar10/lejepa
    objective: {output_dim: 16, sigreg_weight: 0.015}
  lejepa_steady:
    recipe: cifar10/lejepa
    objective: {output_dim: 16, sigreg_weight: 0.05, directions: 256}
    grid: {optimizer.lr: [1e-3]}
arms:
  baseline: {mte.enabled: false}
  mte: {mte.enabled: true}
