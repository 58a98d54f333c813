# mte study studies/adapt.yaml data.train=FASHION_TRAIN data.val=FASHION_TEST --out DIR
title: DINOv2-S adapted to Fashion-MNIST at 56 pixels
recipe: adapt
settings:
  views: {preset: grey, size: 56, global_scale: [0.6, 1.0], blur: 0}
  optimizer.frozen_blocks: 8
  teacher.momentum: 0.97 # so short a run needs a teacher that keeps up
  train: {steps: 150, checkpoint_every: 50}
  monitor: {every: 75, bank: 1000, queries: 500}
arms:
  start: {untrained: true}
  without_mte: {mte.enabled: false}
  adapt: {mte.enabled: true, against: [start, without_mte]}
