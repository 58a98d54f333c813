# mte study studies/adapt_tuning.yaml data.train=FASHION_TRAIN --out DIR
base: adapt.yaml
title: The same three rates for adapting with and without MTE, on held-out training images
held_out: 0.1
seeds: [10] # none of the final runs'
grid:
  optimizer.lr: [1e-4, 3e-4, 1e-3]
