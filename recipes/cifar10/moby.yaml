# MoBY on CIFAR-10, in minutes on a CPU
base: _shared.yaml
objective: {name: moby, hidden_dim: 128, output_dim: 64, queue_length: 1024}
