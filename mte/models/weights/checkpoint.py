"""Finds the backbone among the networks, heads and queues of a training checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mte.core.errors import UserError
from mte.models.strict import some

_CONTAINERS = ("state_dict", "model", "model_state_dict", "module")
# The prefixes of the two networks. The one that its authors evaluate comes first.
_PAIRS = (
    {"teacher": "teacher.", "student": "student."},  # DINO, iBOT
    {"student": "base_encoder.", "teacher": "momentum_encoder."},  # MoCo v3
    {"student": "encoder.", "teacher": "encoder_k."},  # MoBY
    {"student": "encoder_q.", "teacher": "encoder_k."},  # MoCo v1 and v2
)
_WRAPPERS = ("module.", "model.", "encoder.", "base_encoder.", "encoder_q.")


@dataclass(frozen=True)
class FoundBackbone:
    tensors: dict[str, Tensor]  # of one network, without prefixes
    network: str | None  # teacher or student, where the file has such parts
    left_out: tuple[str, ...]  # names outside the backbone's prefix
    dino_arch: str | None  # the `--arch` that DINO's or iBOT's script stored


def find_backbone(content: Any, network: str | None, source: str) -> FoundBackbone:
    tensors = _unwrap(_find_tensors(content))
    if not tensors:
        found = f" It has: {some(map(str, content))}." if isinstance(content, Mapping) else ""
        raise UserError(
            f"{source} holds no weights under a known key ({', '.join(_CONTAINERS)}, teacher or "
            f"student).{found} Save the backbone alone: torch.save(model.state_dict(), PATH)."
        )
    networks = _networks(tensors)
    if network and network not in networks:
        raise UserError(f"{source} has no part that is named as the {network}. Remove #network.")
    network = network or next(iter(networks), None)
    left_out: list[str] = []
    if network:
        left_out += [name for name in tensors if not name.startswith(tuple(networks.values()))]
        tensors = _unwrap(_under(tensors, networks[network]))
    if backbone := _under(tensors, "backbone."):
        left_out += [name for name in tensors if not name.startswith("backbone.")]
        tensors = _unwrap(backbone)
    arch = getattr(content.get("args"), "arch", None) if "teacher" in content else None
    return FoundBackbone(tensors, network, tuple(left_out), arch)


def _find_tensors(content: Any) -> dict[str, Tensor]:
    if not isinstance(content, Mapping):
        return {}
    if nested := [key for key in _PAIRS[0] if isinstance(content.get(key), Mapping)]:
        return {
            f"{key}.{name}": tensor
            for key in nested
            for name, tensor in _find_tensors(content[key]).items()
        }
    for key in _CONTAINERS:
        if tensors := _find_tensors(content.get(key)):
            return tensors
    return {
        # torch.compile leaves its mark wherever a part was compiled.
        re.sub(r"(^|(?<=\.))_orig_mod\.", "", str(name)): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }


def _networks(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The prefix of each network that is there."""
    found = [
        {role: prefix for role, prefix in pair.items() if _under(tensors, prefix)}
        for pair in _PAIRS
    ]
    # A lone `encoder.` is part of many a model, so only DINO's names count without their pair.
    return next((pair for pair in found if len(pair) == 2), found[0])


def _unwrap(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefixes that all names share."""
    for prefix in _WRAPPERS:
        if tensors and all(name.startswith(prefix) for name in tensors):
            return _unwrap(_under(tensors, prefix))
    return tensors


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
