objective: {name: "my_objective:Regression", width: 32}
views: {size: 32}
backbone: {patch_size: 8, dim: 32, depth: 2, heads: 2}
train: {steps: 3, batch_size: 8}
