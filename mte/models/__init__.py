"""A MODEL becomes an `Encoder`."""

from mte.backbones.config import Model, model_name

__all__ = ["Model", "model_name"]
