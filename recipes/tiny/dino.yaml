# DINO for trying a set-up in seconds
base: _shared.yaml
objective: {name: dino, hidden_dim: 64, bottleneck_dim: 16, prototypes: 128}
views: {local_count: 2, local_size: 16}
optimizer: {clip: 3.0, clip_per: tensor, freeze: {prototypes: 0.1}}
