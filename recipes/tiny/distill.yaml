# Distillation for trying a set-up in seconds (give teacher.weights)
base: _shared.yaml
objective: {name: distill}
views: {global_count: 1}
teacher: {size: auto}
