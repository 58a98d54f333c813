"""Whether a run is compiled."""

from mte.core.errors import UserError
from mte.engine.config import TrainConfig
from mte.engine.parallel.launch import Processes

# An estimate: compiling takes a few minutes, and saves a GPU some tens of milliseconds a step.
_STEPS_THAT_REPAY = 5000


def compiles(train: TrainConfig, processes: Processes, steps: int) -> bool:
    on_gpu = processes.device.type == "cuda"
    if train.cuda_graphs and (not on_gpu or processes.deepspeed or not train.compile):
        raise UserError(
            "train.cuda_graphs replays a pass that is compiled whole, on a CUDA GPU and without "
            "DeepSpeed. Set train.cuda_graphs=false, or change train.compile or the launcher."
        )
    if train.compile == "auto":
        return train.cuda_graphs or (on_gpu and steps >= _STEPS_THAT_REPAY)
    return train.compile
