"""The objectives, one to a file."""

from collections.abc import Mapping
from typing import Any

from mte.core.config import Config, parse_config
from mte.core.errors import UserError
from mte.core.objective import BaseObjective
from mte.core.plugins import find_component
from mte.objectives.byol import Byol
from mte.objectives.dino import Dino
from mte.objectives.dinov2 import Dinov2
from mte.objectives.distill import Distill
from mte.objectives.ibot import Ibot
from mte.objectives.lejepa import Lejepa
from mte.objectives.mae import Mae
from mte.objectives.moby import Moby
from mte.objectives.mocov3 import MocoV3
from mte.objectives.semisupervised import Semisupervised
from mte.objectives.simclr import Simclr
from mte.objectives.supervised import Supervised
from mte.objectives.vicreg import Vicreg

OBJECTIVES: dict[str, type[BaseObjective]] = {
    "dino": Dino,
    "ibot": Ibot,
    "mocov3": MocoV3,
    "byol": Byol,
    "moby": Moby,
    "supervised": Supervised,
    "simclr": Simclr,
    "dinov2": Dinov2,
    "distill": Distill,
    "lejepa": Lejepa,
    "vicreg": Vicreg,
    "mae": Mae,
    "semisupervised": Semisupervised,
}


def find_objective(section: Mapping[str, Any]) -> tuple[type[BaseObjective], Config]:
    """The class that a recipe's `objective` section names, and its validated options."""
    options = dict(section)
    if (name := options.pop("name", None)) is None:
        raise UserError(f"Set objective.name to one of: {', '.join(OBJECTIVES)}.")
    objective_type = objective_class(name)
    return objective_type, parse_config(objective_type.config_type, options, "objective")


def objective_class(name: str) -> type[BaseObjective]:
    return find_component(str(name), OBJECTIVES, BaseObjective, "objective.name")
