# Supervised training for trying a set-up in seconds
base: _shared.yaml
objective: {name: supervised}
views: {preset: supervised, global_count: 1}
