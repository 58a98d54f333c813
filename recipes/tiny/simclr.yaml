# SimCLR for trying a set-up in seconds
base: tiny/mocov3
objective: {name: simclr}
