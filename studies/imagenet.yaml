# accelerate launch --config_file launch/multi_gpu.yaml -m mte study studies/imagenet.yaml \
#   data.train=IMAGENET/train data.val=IMAGENET/val train.device_batch_size=128 --out DIR
# The paper's comparison as far as it is known. It needs GPUs, and has never been run.
title: MTE on and off, ImageNet, 100 epochs with two views
settings: {train.epochs: 100, views.local_count: 0}
scores: [knn, linear]
groups:
  dino: {recipe: imagenet/dino_vits}
  ibot: {recipe: imagenet/ibot_vits}
  mocov3: {recipe: imagenet/mocov3_vits}
  byol: {recipe: imagenet/byol_vits}
  moby: {recipe: imagenet/moby_swint}
arms:
  baseline: {mte.enabled: false}
  mte: {mte.enabled: true}
