"""Regions: functions that a run compiles whole, and that are plain functions everywhere else."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import _StopRecomputationError

from mte.core.collectives import gather_objects, process_index
from mte.core.errors import UserError

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., Any]

_MOST_VARIANTS = 64  # of one region: each network, size of view and stage has its own
_MOST_PASSES = 4  # each takes minutes. A BatchNorm that thaws needs one more, as does a rare mask
# Drop-path and dropout then draw from the generator that they use uncompiled.
_INDUCTOR_OPTIONS = {"fallback_random": True}
_REPLAY_OPTIONS = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}
# With vectors of 512 bits, g++ 12 drops stores from the kernels that transpose 16-bit numbers.
_NARROW_VECTORS = {"cpp.simdlen": 256}


class Compiler:
    """One run's compiled regions. What cannot be compiled runs plainly, and one line says so."""

    def __init__(
        self, backend: str | Function, whole: bool, cuda_graphs: bool, sixteen_bits: bool
    ) -> None:
        self.backend, self.cuda_graphs = backend, cuda_graphs
        narrow = sixteen_bits and torch.backends.cpu.get_cpu_capability() == "AVX512"
        self._options = _INDUCTOR_OPTIONS | (_NARROW_VECTORS if narrow else {})
        self.whole = whole  # the pass is one region. Otherwise each block is one
        self.works = True  # until the backend fails
        self.failures: list[str] = []
        self._regions: dict[Function, Function] = {}
        self._plain: set[Function] = set()
        self._modules: set[nn.Module] = set()
        self._agreed = False

    def agree(self, device: torch.device) -> None:
        """Among several processes. All compile or none, since it reorders their messages."""
        self.call(partial(_trial, torch.ones(2, device=device)), instead=lambda: torch.ones(2))
        lines = [line for each in gather_objects(self.failures) for line in each]
        if lines and not self.failures:
            self._report(lines[0])
        self.works, self._agreed = not lines, True

    def call(self, call: partial[T], instead: Callable[[], T], is_pass: bool = False) -> T:
        """`call()` with its function compiled, or else `instead()`."""
        function, replays = call.func, is_pass and self.cuda_graphs
        if not self.works or function in self._plain:
            return instead()
        if function not in self._regions:
            options: Any = self._options | (_REPLAY_OPTIONS if replays else {})
            self._regions[function] = torch.compile(
                function,
                backend=self.backend,
                options=options if self.backend == "inductor" else None,
                fullgraph=True,
                dynamic=False,
            )
        limit = _MOST_PASSES if is_pass else _MOST_VARIANTS
        try:
            # The backward pass is compiled now too, while a failure can still be made good.
            with (
                torch._dynamo.config.patch(recompile_limit=limit),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                if replays:
                    torch.compiler.cudagraph_mark_step_begin()
                result: T = self._regions[function](*call.args, **call.keywords)
            # The next replay writes over what this one gave.
            return tree_map_only(Tensor, Tensor.clone, result) if replays else result
        except (torch.OutOfMemoryError, _StopRecomputationError):  # by which a recomputing ends
            raise
        except Exception as error:
            logger.debug("%s does not compile.", function.__qualname__, exc_info=True)
            self._plain.add(function)
            self.whole &= not is_pass
            self.works = not isinstance(error, torch._dynamo.exc.ShortenTraceback)
            cause = str(error).strip().partition("\n")[0].rstrip(".")
        if not self.works and self._agreed:
            raise UserError(
                f"Compiling failed, and one process cannot go on without it alone: {cause}. Give "
                "train.compile=false."
            )
        if not self.works:
            line = f"Compiling failed, so the run goes on uncompiled: {cause}."
        elif is_pass:
            line = f"The pass does not compile whole, so only its blocks are compiled: {cause}."
        else:
            line = f"{function.__qualname__} does not compile, and runs as it is: {cause}."
        result = instead()  # which raises if the fault is not the compiler's
        self._report(line)
        return result

    def make_regions(self, modules: Iterable[nn.Module]) -> None:
        """Of their `forward`, until the end. Hooks stay outside, as ZeRO's must."""
        for module in set(modules) - self._modules:
            if "forward" not in vars(module):
                self._modules.add(module)
                vars(module)["forward"] = MethodType(region(type(module).forward), module)

    def close(self) -> None:
        for module in self._modules:
            vars(module).pop("forward", None)
        for function in self._regions:  # or a later run would meet the limits on variants
            torch._dynamo.reset_code(function.__code__)

    def _report(self, line: str) -> None:
        self.failures.append(line)
        if process_index() == 0:
            logger.warning(line)


def _trial(x: Tensor) -> Tensor:
    return x.sin()


# Not a context variable, since a GPU's backward pass recomputes blocks on another thread.
_active: Compiler | None = None


def active_compiler() -> Compiler | None:
    return _active if _active is not None and _active.works else None


@contextmanager
def compiling(compiler: Compiler | None) -> Iterator[None]:
    """Within this, regions go to `compiler`. With None they are plain."""
    global _active
    outer, _active = _active, compiler
    try:
        yield
    finally:
        _active = outer


@contextmanager
def compiled(
    backend: str | Function = "inductor",
    whole: bool = True,
    cuda_graphs: bool = False,
    sixteen_bits: bool = True,
) -> Iterator[Compiler]:
    """`sixteen_bits` says that the regions may compute in bf16 or fp16."""
    compiler = Compiler(backend, whole, cuda_graphs, sixteen_bits)
    with closing(compiler), compiling(compiler):
        yield compiler


def region(function: Callable[P, T]) -> Callable[P, T]:
    """It must keep its shapes from call to call, and take what changes as tensors."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        if torch.compiler.is_compiling() or _active is None:
            return function(*arguments, **options)
        call = partial(function, *arguments, **options)
        return _active.call(call, instead=call)

    return run
