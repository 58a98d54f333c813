# accelerate launch --config_file launch/multi_gpu.yaml -m mte study \
#   studies/imagenet_ablations.yaml data.train=IMAGENET/train data.val=IMAGENET/val --out DIR
# The paper's ablations; the 300 classes and the token counts are our choice. It needs GPUs, and
# has never been run.
title: MTE's ablations under DINO, 300 ImageNet classes
recipe: imagenet/dino_vits
classes: 300
settings: {views.local_count: 0}
scores: [knn, linear]
arms:
  mte: {mte.enabled: true}
  baseline: {mte.enabled: false}
  no_cls_tokens: {mte.cls_tokens: 0}
  no_ten: {mte.ten: false}
  no_pooled_tokens: {mte.pooled_tokens: 0}
  no_distillation: {mte.distillation: false}
  no_mask: {mte.mask: false}
  mean_pooling: {mte.pooling: mean}
  max_pooling: {mte.pooling: max}
  cls_tokens_1: {mte.cls_tokens: 1}
  cls_tokens_8: {mte.cls_tokens: 8}
  pooled_tokens_2: {mte.pooled_tokens: 2}
  pooled_tokens_10: {mte.pooled_tokens: 10}
  shared_heads: {mte.shared_heads: true}
  identical_start: {mte.identical_start: true}
