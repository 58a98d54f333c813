# Teach a small model what teacher.weights knows (downloads ResNet-18 unless a backbone is given)
base: _few_minutes.yaml
objective: {name: distill}
backbone: {name: resnet18, weights: "timm:resnet18.a1_in1k"}
views: {global_count: 1}
teacher: {size: auto}
optimizer: {lr: 2e-3}
