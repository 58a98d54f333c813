# MoCo v3 for trying a set-up in seconds
base: _shared.yaml
objective: {name: mocov3, hidden_dim: 64, output_dim: 16}
