# mte study studies/position_dino.yaml data.train=CIFAR_TRAIN data.val=CIFAR_TEST --out DIR
# Give the best three of position_tuning.yaml as study.only=A,B,C.
base: position.yaml
title: Position schemes under DINO with MTE, CIFAR-10
recipe: cifar10/dino
settings: {mte.enabled: true, train.steps: 500}
scores: [knn, linear]
only: [learned, mpvg, sape2+learned] # the usual table, and the best of two papers
