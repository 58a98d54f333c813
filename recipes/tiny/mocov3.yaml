# MoCo v3 for trying a set-up in seconds
base: _shared.yaml
objective: {name: mocov3, hidden_dim: 64, output_dim: 16}
optimizer: {lr: 1e-4} # at so small a batch, BatchNorm makes a higher rate erratic
