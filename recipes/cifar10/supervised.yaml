# Supervised training on CIFAR-10, in minutes on a CPU
base: _shared.yaml
objective: {name: supervised}
# Crops and flips alone: a network that sees each image a few times has no need of regularisers.
views: {preset: supervised, randaugment: 0, cutmix: 0, erasing: 0}
