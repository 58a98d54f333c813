"""The ViT, and the adapters for timm's other models."""
