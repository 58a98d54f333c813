"""Every process holds the whole model: one device, or Accelerate's DDP on several."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mte.core.batch import Batch
from mte.core.compiling import active_compiler
from mte.core.learner import PassResult
from mte.engine.groups import TrainedParameter
from mte.engine.parallel.launch import Processes
from mte.engine.parallel.strategy import Shard, Strategy


class Replicated(Strategy):
    sharded = False

    def __init__(
        self,
        model: nn.Module,
        trained: Sequence[TrainedParameter],
        optimizer: Optimizer,
        processes: Processes,
    ) -> None:
        super().__init__(trained, optimizer, processes.device)
        self._parameters = [entry.parameter for entry in trained]
        self.shards = [Shard(range(p.numel()), p) for p in self._parameters]
        self._model = model if processes.count == 1 else _distribute(model, processes)

    def accumulate(
        self, batch: Batch, progress: float, weight: Tensor | float, last: bool
    ) -> PassResult:
        ddp = self._model if isinstance(self._model, DistributedDataParallel) else None
        frozen = [e.parameter for e in self.trained if batch.step < e.settings.first_step]
        if (compiler := active_compiler()) is not None:
            frozen = []  # a thaw would compile the pass again. The optimiser passes over them
            if compiler.cuda_graphs and not last:
                self.gradients()  # in memory of their own, which the next replay leaves alone
        with nullcontext() if last or ddp is None else ddp.no_sync():
            with without_gradient(frozen):
                result = self._model(batch=batch, progress=progress)
            root = _Reach.apply(result.loss, *self._parameters) if ddp or frozen else result.loss
            with without_gradient(frozen):  # again, for blocks that are recomputed
                (weight * root).backward()
        return result._replace(loss=result.loss.detach())

    def gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self._parameters:
            # An unused tensor steps with a zero gradient, as it must within ZeRO's flat shards.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def step(self) -> None:
        self.optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    def close(self) -> None:
        del self._model  # DDP's hooks go with it


@contextmanager
def without_gradient(parameters: Sequence[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


class _Reach(torch.autograd.Function):
    """Leads the backward pass to every parameter, since DDP would wait for one that is unused."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


def _distribute(model: nn.Module, processes: Processes) -> nn.Module:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # Buffers agree by construction, and a broadcast would only hide it if they did not.
    options = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    accelerator = Accelerator(
        cpu=processes.device.type == "cpu",
        mixed_precision="no",
        dynamo_backend="no",
        kwargs_handlers=[options],
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Accelerate has no other name
        prepared = accelerator.prepare_model(model, device_placement=False)
    if not isinstance(prepared, DistributedDataParallel):
        raise RuntimeError(f"Accelerate did not set up DDP for {processes.count} processes.")
    return prepared
