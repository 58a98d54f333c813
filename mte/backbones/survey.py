"""Learns the structure of an unknown model by watching one forward pass."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_BLOCK = re.compile(r"(block|neck|basic|residual\w*)\w{0,3}$", re.IGNORECASE)
M = TypeVar("M", bound=nn.Module)


def stand_in(model: M) -> M:
    """A copy to experiment on, all trainable. Its weights share the original's memory."""
    shared = {id(p): nn.Parameter(p.detach(), p.is_floating_point()) for p in model.parameters()}
    return copy.deepcopy(model, shared)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, which moves no statistics. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def find_layers(model: nn.Module, run: Callable[[], Any]) -> tuple[list[str], dict[str, int]]:
    """The names of the repeated blocks in order, and each parameter's layer.

    What runs between two blocks, such as downsampling, belongs to the later one.
    """
    calls: list[tuple[str, bool]] = []  # each module that returned, and whether with a tensor

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((name, isinstance(output, Tensor)))

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        run()

    candidates = set(_block_names(model))
    blocks = [name for name, tensor in dict(calls).items() if tensor and name in candidates]
    layer_of_module, finished = {"": 0}, 0
    for name, _ in calls:
        layer_of_module.setdefault(name, 0 if blocks and not finished else finished + 1)
        finished += name in blocks
    layers = {}
    for name, _ in model.named_parameters():
        inside = (i + 1 for i, block in enumerate(blocks) if name.startswith(f"{block}."))
        outside = layer_of_module.get(name.rpartition(".")[0], len(blocks) + 1)
        layers[name] = next(inside, min(outside, len(blocks) + 1))
    return blocks, layers


def parameters_behind(*outputs: Tensor) -> set[Tensor]:
    """The leaves that a backward pass from `outputs` would reach."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _block_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost modules in a list or a stage that are named as timm names its blocks."""
    listed = isinstance(module, nn.Sequential | nn.ModuleList) or "Stage" in type(module).__name__
    for name, child in module.named_children():
        if listed and _BLOCK.search(type(child).__name__):
            yield prefix + name
        else:
            yield from _block_names(child, f"{prefix}{name}.")
