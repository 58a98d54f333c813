"""Loads tensors into a module, or says exactly why they do not belong there."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from mte.core.errors import UserError


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """A tensor that is missing, unused, of another shape or not finite is an error."""
    expected = module.state_dict()
    # Older files lack BatchNorm's step counter, which changes no output.
    counters = {name: expected[name] for name in expected if name.endswith("num_batches_tracked")}
    tensors = {**counters, **tensors}
    problems = {
        "missing": [name for name in expected if name not in tensors],
        "unused": [name for name in tensors if name not in expected],
        "of another shape": [
            f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}"
            for name, tensor in tensors.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
    }
    if lines := [f"  {kind}: {some(names)}" for kind, names in problems.items() if names]:
        raise UserError(
            "\n".join([f"The tensors of {source} do not fit the backbone:", *lines])
            + "\nLoading only some would silently change the features. Check that these are "
            "the right weights, and the architecture that they were trained with."
        )
    broken = [name for name, _ in module.named_parameters() if not tensors[name].isfinite().all()]
    if broken:
        raise UserError(
            f"{source} holds NaN or infinite weights: {some(broken)}. Use an earlier checkpoint."
        )
    module.load_state_dict(tensors)


def some(names: Iterable[str], shown: int = 4) -> str:
    """The first few names, and how many follow."""
    names = list(names)
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return "; ".join(names[:shown]) + rest
