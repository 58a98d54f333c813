# Supervised training on CIFAR-10, in minutes on a CPU
base: _shared.yaml
objective: {name: supervised}
views: {preset: supervised}
