"""The ViT, the adapters for timm's other models, and reading weights."""
