"""Self-supervised pretraining of vision backbones with Multi-Token Enhancing."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `mte --help` does not wait for torch.
_MODULES = {
    "pretrain": "workflows.pretrain",
    "inspect": "workflows.inspect",
    "evaluate": "workflows.evaluate",
    "embed": "workflows.embed",
    "predict": "workflows.predict",
    "export_backbone": "workflows.export",
    "study": "workflows.study",
    "analyze": "workflows.analyze",
    "write_report": "workflows.report",
    "load_backbone": "workflows.load",
    "UserError": "core.errors",
    "Config": "core.config",
    "Backbone": "core.backbone",
    "Tokens": "core.backbone",
    "Objective": "core.objective",
    "MlpHead": "objectives.stacked",
    "PositionScheme": "core.position",
    "PositionPlan": "core.position",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mte' has no attribute '{name}'")
    return getattr(import_module(f"mte.{_MODULES[name]}"), name)
