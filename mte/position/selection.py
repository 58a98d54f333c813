"""The schemes by name, and which lists of them make sense."""

from collections.abc import Mapping, Sequence
from typing import Any

from mte.core.backbone import Pool
from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.core.plugins import find_component
from mte.core.position import Host, PositionScheme
from mte.core.randomness import seeded
from mte.position.cope import Cope
from mte.position.cpe import Cpe
from mte.position.lape import Lape
from mte.position.learned import Learned
from mte.position.mpvg import Mpvg
from mte.position.none import NoPosition
from mte.position.peg import Peg
from mte.position.pvg import Pvg
from mte.position.rope import Rope
from mte.position.sape2 import Sape2
from mte.position.sincos import SinCos
from mte.position.table import TableScheme

NONE = "none"
SCHEMES: dict[str, type[PositionScheme]] = {
    NONE: NoPosition,
    "learned": Learned,
    "sincos": SinCos,
    "rope": Rope,
    "lape": Lape,
    "pvg": Pvg,
    "mpvg": Mpvg,
    "cope": Cope,
    "sape2": Sape2,
    "peg": Peg,
    "cpe": Cpe,
}


class Selection:
    """A checked list of schemes with their options, before any of them is built."""

    def __init__(self, names: Sequence[str], options: Mapping[str, Mapping[str, Any]]) -> None:
        self.types: dict[str, type[PositionScheme]] = {
            name: find_component(name, SCHEMES, PositionScheme, "backbone.position")
            for name in names
        }
        _check_list(names, self.types)
        for name in options:
            if name not in names and options[name]:
                raise UserError(
                    f"position.{name} is set, but backbone.position is {','.join(names)}. "
                    f"Add '{name}' to backbone.position, or remove its options."
                )
        self.options = {
            name: parse_config(scheme.config_type, options.get(name, {}), f"position.{name}")
            for name, scheme in self.types.items()
        }

    def pool(self, asked: Pool | None) -> Pool | None:
        """The pooling asked for, or else the one that a scheme requires, if any."""
        reason = f"backbone.pool is {asked}"
        for name, scheme in self.types.items():
            if scheme.pool and asked not in (None, scheme.pool):
                raise UserError(
                    f"'{name}' needs backbone.pool={scheme.pool}, but {reason}. Change one of them."
                )
            if scheme.pool:
                asked, reason = scheme.pool, f"'{name}' needs {scheme.pool}"
        return asked

    def build(self, host: Host, seed: int) -> dict[str, PositionScheme]:
        schemes = {}
        for name, scheme in self.types.items():
            with seeded(seed, "position", name):
                schemes[name] = scheme(self.options[name], host)
        return schemes


def _check_list(names: Sequence[str], types: Mapping[str, type[PositionScheme]]) -> None:
    tables = [name for name, scheme in types.items() if issubclass(scheme, TableScheme)]
    if len(types) < len(names):
        problem = "it names a scheme twice. Name each once"
    elif NONE in names and len(names) > 1:
        problem = f"'{NONE}' means no position at all. Use it alone, or leave it out"
    elif len(tables) > 1:
        problem = (
            f"'{tables[0]}' and '{tables[1]}' each bring their own table of positions. Keep one "
            "(lape, pvg and mpvg choose theirs with position.NAME.table=learned or sincos)"
        )
    else:
        return
    raise UserError(f"backbone.position cannot be {','.join(names)}: {problem}.")
