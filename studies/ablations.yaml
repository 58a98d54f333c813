# mte study studies/ablations.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: MTE without each of its parts, CIFAR-10
settings:
  # All of MTE, with the narrow start that the stored results had.
  mte: {cls_tokens: 4, cls_start_std: 0.02}
  train: {steps: 3000, checkpoint_every: 250}
  monitor: {every: 0, bank: 5000, queries: 1000}
scores: [knn, linear]
# DINO gains most in mte.yaml. Arms with MTE take its rate there, and the others the baseline's.
groups:
  dino:
    recipe: cifar10/dino
    optimizer.lr: 3e-3
    arms: {baseline: {optimizer.lr: 1e-3}, class_token_baseline: {optimizer.lr: 1e-3}}
arms:
  mte: {mte.enabled: true}
  no_cls_tokens: {mte.cls_tokens: 0}
  no_ten: {mte.ten: false}
  no_pooled_tokens: {mte.pooled_tokens: 0}
  no_distillation: {mte.distillation: false}
  shared_heads: {mte.shared_heads: true}
  identical_start: {mte.identical_start: true}
  baseline: {mte.enabled: false}
  # The recipe's global token is the patch mean, which is the stronger baseline. The paper's is
  # the class token.
  class_token_baseline: {mte.enabled: false, backbone.pool: cls, against: [baseline]}
  class_token_mte: {backbone.pool: cls, against: [class_token_baseline, mte]}
