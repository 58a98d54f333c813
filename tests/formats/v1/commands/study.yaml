recipe: tiny/byol
held_out: 0.5
seeds: [0]
arms:
  plain: {mte.enabled: false}
  mte: {}
