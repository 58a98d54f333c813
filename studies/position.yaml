# mte study studies/position.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: Position schemes under supervised training, CIFAR-10
recipe: cifar10/supervised
settings:
  mte: {enabled: false, cls_tokens: 4} # all of MTE, where position_dino.yaml turns it on
  # A convolutional stem leaks position, and the layer-wise schemes need several blocks.
  # Each scheme pools as in its paper: by the class token, unless it needs the mean.
  backbone: {stem: linear, patch_size: 4, depth: 3, pool: null}
  optimizer.lr: 3e-3 # position_tuning.yaml's choice for all but mpvg
  train: {steps: 800, checkpoint_every: 250}
  monitor: {every: 0, bank: 2000, queries: 1000}
scores: [classifier, knn]
shifts: [1, 2, 4]
sizes: [24, 48]
arms:
  learned: {backbone.position: learned}
  none: {backbone.position: none}
  sincos: {backbone.position: sincos}
  rope: {backbone.position: rope}
  rope_scaled: {backbone.position: rope, position.rope.scaled: true, against: [learned, rope]}
  lape: {backbone.position: lape}
  # PVG and MPVG pool by the mean, which may be all of their gain.
  learned_mean: {backbone.position: learned, backbone.pool: mean}
  pvg: {backbone.position: pvg, against: [learned, learned_mean]}
  mpvg: {backbone.position: mpvg, optimizer.lr: 1e-3, against: [learned, pvg, mpvg_bias]}
  mpvg_bias: {backbone.position: mpvg, position.mpvg.last: bias}
  cope: {backbone.position: cope}
  sape2: {backbone.position: sape2}
  sape2_interval:
    {backbone.position: sape2, position.sape2.sum: interval, against: [learned, sape2]}
  sape2+learned: {backbone.position: [sape2, learned]}
  peg: {backbone.position: peg}
  cpe: {backbone.position: cpe}
