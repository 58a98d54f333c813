format_version: 1
recipe: run/config.yaml
held_out: 0.5
seeds: [0]
arms:
  start: {untrained: true}
  trained: {mte.enabled: true}
