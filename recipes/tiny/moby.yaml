# MoBY for trying a set-up in seconds
base: _shared.yaml
objective: {name: moby, hidden_dim: 64, output_dim: 16, queue_length: 60}
optimizer: {clip: 5.0}
