# Learning from a few labels, for trying a set-up in seconds
base: tiny/simclr
objective: {name: semisupervised}
