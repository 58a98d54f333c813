"""All that ZeRO needs from DeepSpeed beyond its public interface. Check it at each new version."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from mte.core.errors import UserError

VERSIONS = ">=0.20,<0.21"  # as in pyproject.toml


def import_deepspeed() -> ModuleType:
    try:
        import deepspeed
    except ImportError as error:
        raise UserError(
            f"The launcher asks for DeepSpeed, which cannot be imported ({error}). Install this "
            "package with its [deepspeed] extra."
        ) from None
    if not SpecifierSet(VERSIONS).contains(deepspeed.__version__, prereleases=True):
        raise UserError(
            f"DeepSpeed {deepspeed.__version__} may lay out its shards in a way that this package "
            f"would misread. Run: pip install 'deepspeed{VERSIONS}'"
        )
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # it writes to standard output
    # Its collectives go by names that torch has deprecated, and would say so at every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is dep", FutureWarning)
    # On a CPU it would spend a minute compiling this op, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def fragment(parameter: Any) -> tuple[range, int]:
    """Stages 1 and 2: this process's stretch of the parameter, and its offset in the flat shard."""
    if (mapping := parameter._hp_mapping) is None:
        return range(0), 0
    own = mapping.lp_fragment_address
    return range(own.start, own.start + own.numel), mapping.hp_fragment_address.start


def fragment_gradient(parameter: Any) -> Tensor:
    """Stages 1 and 2. The public `safe_get_full_grad` would send every gradient round once more."""
    return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)


def partition(optimizer: Any, parameter: nn.Parameter) -> tuple[Tensor, int, int]:
    """Stage 3: the flat shard with this process's part of the parameter, its offset and size."""
    index, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
    return optimizer.fp32_partitioned_groups_flat[index], offset, size


def whole_size(parameter: Any) -> int:
    """Stage 3, where a parameter that is not gathered has no elements."""
    return parameter.ds_numel


@contextmanager
def gathered(parameters: Sequence[Any]) -> Iterator[None]:
    """Stage 3, for reading. The public `GatheredParameters` sends an all-gather for each tensor."""
    absent = [parameter for parameter in parameters if parameter.ds_status.name == "NOT_AVAILABLE"]
    if absent:
        absent[0].all_gather_coalesced(absent).wait()
    yield
    if absent:
        absent[0].partition(param_list=absent)


def wiring(module: nn.Module, copy: bool = True) -> dict[str, Any]:
    """The attributes through which stage 3 takes hold of a module."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_parameters")
    return {name: vars(module)[name].copy() if copy else vars(module)[name] for name in names}
