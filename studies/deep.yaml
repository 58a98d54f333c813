# mte study studies/deep.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: MTE on and off in six blocks with the class token, CIFAR-10
settings:
  mte.cls_tokens: 4
  backbone: {depth: 6, pool: cls}
  train: {steps: 1200}
  monitor: {every: 0, bank: 5000, queries: 1000}
scores: [knn, linear]
# Each side has its best rate in deep_tuning.yaml. The group's is the baseline's, at either length.
groups:
  mocov3:
    recipe: cifar10/mocov3
    optimizer.lr: 3e-3
    arms: {mte: &rate {optimizer.lr: 9e-3}, cls_alone: *rate, pooled_alone: *rate}
  byol:
    recipe: cifar10/byol
    only: [baseline, mte, equal_time]
    # Without wider heads, a faster teacher and more steps, its baseline barely learns here.
    objective.hidden_dim: 512
    teacher.momentum: 0.8
    train.steps: 2000
    optimizer.lr: 3e-3
  dino:
    recipe: cifar10/dino
    only: [baseline, mte, equal_time, pooled_alone]
    # Without a slower teacher and more steps, its features shrink to a few directions here.
    teacher.momentum: 0.99
    train.steps: 4000
    optimizer.lr: 1e-3
    arms: {mte: &dino_rate {optimizer.lr: 3e-3}, pooled_alone: *dino_rate}
arms:
  baseline: {mte.enabled: false}
  mte: {mte.enabled: true, against: [baseline, equal_time, pooled_alone]}
  equal_time: {mte.enabled: false, time_of: mte}
  cls_alone: {mte.pooled_tokens: 0}
  pooled_alone: {mte.cls_tokens: 0, against: [baseline, equal_time]}
