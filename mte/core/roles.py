"""Modules tell the optimiser what their parameters are; shapes alone would mislead it."""

from collections.abc import Callable

from torch import nn

from mte.core.learner import Kind, Part, Role


class Stacked(nn.Module):
    """Its own parameters are `copies` separate layers' parameters, stacked on the first axis."""

    copies: int
    part: Part | None = None  # where it differs from the part that the module sits in


def parameter_roles(
    module: nn.Module, part: Part, layer_of: Callable[[str], int]
) -> dict[str, Role]:
    """The role of each of the module's parameters, by name."""
    embeddings = {
        f"{path}.{name}".lstrip(".")
        for path, owner in module.named_modules()
        for name in getattr(owner, "no_weight_decay", set)()
    }
    roles = {}
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        own_part, copies, axes = part, 1, parameter.ndim
        if isinstance(owner, Stacked):
            own_part, copies, axes = owner.part or part, owner.copies, axes - 1
        kind: Kind = "vector" if leaf == "bias" or axes <= 1 else "weight"
        roles[name] = Role(
            own_part, "embedding" if name in embeddings else kind, layer_of(name), copies
        )
    return roles
