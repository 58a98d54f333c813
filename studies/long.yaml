# mte study studies/long.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
base: _long.yaml
title: No MTE, pooled tokens alone and all of MTE at equal time, over three lengths, CIFAR-10
scores: [knn, linear, finetune, fused]
finetune: {label_fraction: 0.01}
# The steps give equal times. On one idle core, the three arms trained on 1,093, 873 and 619 images
# a second under MoCo v3, and on 1,069, 882 and 601 under DINO. Each arm's rate is the top of a
# parabola through its best score in long_tuning.yaml and the two beside it.
groups:
  mocov3_short:
    recipe: cifar10/mocov3
    arms:
      baseline: {train.steps: 1000, optimizer.lr: 1.6e-3}
      pooled: {train.steps: 800, optimizer.lr: 3.4e-3}
      all: {train.steps: 565, optimizer.lr: 4.6e-3}
  mocov3_medium:
    recipe: cifar10/mocov3
    arms:
      baseline: {train.steps: 4000, optimizer.lr: 1.6e-3}
      pooled: {train.steps: 3200, optimizer.lr: 3.4e-3}
      all: {train.steps: 2260, optimizer.lr: 4.6e-3}
  mocov3_long:
    recipe: cifar10/mocov3
    seeds: [0, 1]
    arms:
      baseline: {train.steps: 16000, optimizer.lr: 1.6e-3}
      pooled: {train.steps: 12800, optimizer.lr: 3.4e-3}
      all: {train.steps: 9040, optimizer.lr: 4.6e-3}
  dino_short: &dino
    recipe: cifar10/dino
    teacher.momentum: 0.99
    views: {global_scale: [0.5, 1], jitter: 0.8, grey: 0.2}
    arms:
      baseline: {train.steps: 1000, optimizer.lr: 1.2e-3}
      pooled: {train.steps: 825, optimizer.lr: 6.3e-3}
      all: {train.steps: 562, optimizer.lr: 4e-3}
  dino_medium:
    <<: *dino
    arms:
      baseline: {train.steps: 4000, optimizer.lr: 1.2e-3}
      pooled: {train.steps: 3300, optimizer.lr: 6.3e-3}
      all: {train.steps: 2250, optimizer.lr: 4e-3}
  dino_long:
    <<: *dino
    seeds: [0, 1]
    arms:
      baseline: {train.steps: 16000, optimizer.lr: 1.2e-3}
      pooled: {train.steps: 13200, optimizer.lr: 6.3e-3}
      all: {train.steps: 9000, optimizer.lr: 4e-3}
