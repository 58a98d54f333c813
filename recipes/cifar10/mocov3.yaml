# MoCo v3 on CIFAR-10, in minutes on a CPU
base: _shared.yaml
objective: {name: mocov3, hidden_dim: 128, output_dim: 64, layers: 2}
