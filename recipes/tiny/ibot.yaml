# iBOT for trying a set-up in seconds
base: tiny/dino
objective: {name: ibot}
