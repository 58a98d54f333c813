# mte study studies/baselines.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
title: LeJEPA and VICReg with and without MTE at equal CPU time, CIFAR-10
settings:
  mte.cls_tokens: 4
  train: {steps: 800}
  monitor: {every: 0, bank: 500, queries: 100}
scores: [knn]
# The recipes hold the best settings of baselines_tuning.yaml: for each side, to 0.2 points.
# In one interleaved measurement, a step with MTE took 1.43 and 1.40 times the CPU time.
groups:
  lejepa: {recipe: cifar10/lejepa, arms: {equal_time: {train.steps: 1143}}}
  vicreg: {recipe: cifar10/vicreg, arms: {equal_time: {train.steps: 1122}}}
arms:
  equal_time: {mte.enabled: false}
  mte: {mte.enabled: true}
