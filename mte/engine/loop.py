"""The one training loop, for pretraining, supervised training and fine-tuning alike."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import Protocol

from mte.core.batch import Batch, BatchSplit
from mte.core.collectives import gather_objects
from mte.core.compiling import compiled, compiling
from mte.core.errors import UserError
from mte.core.learner import Figures, Learner
from mte.engine.compile_choice import compiles
from mte.engine.config import OptimizerConfig, TeacherConfig, TrainConfig
from mte.engine.display import Display
from mte.engine.feed import Feed
from mte.engine.groups import check_optimizer
from mte.engine.pace import Pace
from mte.engine.parallel.launch import Processes
from mte.engine.parallel.strategy import Strategy
from mte.engine.precision import choose_precision
from mte.engine.run.folder import RunFolder
from mte.engine.run.recorder import Listener, Recorder
from mte.engine.schedules import Schedules
from mte.engine.setup import move_to_device, strategy_for
from mte.engine.signals import stop_requests
from mte.engine.skipping import SkipCount, SkipWatch
from mte.engine.stepper import Stepper, StepResult

logger = logging.getLogger(__name__)


class Monitor(Protocol):
    """Called on all processes, with the student whole. `step` counts the steps done, from 0.

    The figures join that step's record. Those of step 0 join step 1's, as `NAME_start`.
    """

    def due(self, step: int, total_steps: int) -> bool: ...

    def __call__(self, step: int) -> dict[str, float]: ...


@dataclass(frozen=True)
class LoopResult:
    step: int
    finished: bool  # False after a signal to stop
    skipped: int
    seconds: float  # in steps, over all sittings of the run
    compile_failures: Sequence[str] = ()


def train(
    learner: Learner,
    batches: Callable[[int, int], Iterator[Batch]],
    folder: RunFolder,
    *,
    processes: Processes,
    split: BatchSplit,
    total_steps: int,
    seed: int,
    train: TrainConfig,
    optimizer: OptimizerConfig,
    teacher: TeacherConfig,
    monitors: Sequence[Monitor] = (),
    listeners: Sequence[Listener] = (),
) -> LoopResult:
    """Train from the folder's newest checkpoint, or from the start, on all processes.

    `batches(start, stop)` yields this process's passes for those steps. On return the learner is
    on the device with whole float32 weights.
    """
    check_optimizer(learner, optimizer, processes)
    precision = choose_precision(train.precision, processes.device)
    schedules = Schedules(optimizer, teacher, split.size, total_steps)
    skips = SkipCount(scales_loss=precision == "fp16")
    modules = move_to_device(learner, skips, processes.device)
    recorder = Recorder(folder, modules, processes, precision, listeners)
    step, seconds = recorder.restore_modules()
    if step >= total_steps:
        return LoopResult(step, True, int(skips.total), seconds)
    if step:
        learner.restored()
        logger.info(f"Continuing from step {step} of {total_steps}.")

    with ExitStack() as stack:
        stop_requested = stack.enter_context(stop_requests())
        strategy = stack.enter_context(
            strategy_for(
                learner,
                optimizer,
                processes=processes,
                split=split,
                precision=precision,
                total_steps=total_steps,
            )
        )
        stack.enter_context(recorder.recording(strategy, train.keep_checkpoints))
        display = stack.enter_context(closing(Display(step, total_steps, processes.is_main)))
        take_step = Stepper(learner, strategy, schedules, skips, split=split, seed=seed)
        watch = SkipWatch(skips, train.max_skipped_steps, total_steps, precision)
        pace = Pace(processes, split.size, seconds)
        due = [monitor for monitor in monitors if step == 0 and monitor.due(0, total_steps)]
        at_start = _observe(due, 0, strategy, display)
        compiler = None
        if compiles(train, processes, total_steps):
            compiling_run = compiled(
                whole=not processes.deepspeed,  # ZeRO's hooks must run between the blocks
                cuda_graphs=train.cuda_graphs,
                sixteen_bits=precision != "fp32",
            )
            compiler = stack.enter_context(compiling_run)
            if processes.count > 1:
                compiler.agree(processes.device)
        compiled_in = step + 1 if compiler else None
        stream = batches(step, total_steps)
        stack.callback(getattr(stream, "close", lambda: None))
        feed = Feed(stream)

        stopping = save_owed = False
        while step < total_steps and not stopping:
            step += 1
            last = step == total_steps
            due = [monitor for monitor in monitors if monitor.due(step, total_steps)]
            logged = step % train.log_every == 0 or step == 1 or last or bool(due)
            save_owed |= step % train.checkpoint_every == 0
            with (
                display.compiling() if step == compiled_in else nullcontext(),
                pace.step(then_pause=logged or save_owed, counts=step != compiled_in),
            ):
                result = take_step(step - 1, pace.take(feed, split.accumulation), feed.has_failed)
                recorder.tell_listeners()
                stopping = stop_requested(feed.has_failed())
            if stopping and (error := next(filter(None, gather_objects(feed.error)), None)):
                skips.take_back()
                recorder.save(step - 1, pace.seconds, wait=True)
                raise UserError(f"{error}\nStep {step - 1} is saved, and the run can continue.")
            if logged:
                recorder.catch_up()
                record = Figures(_figures(result, schedules, step - 1, learner) | watch.figures())
                with strategy.gathered(list(learner.state.parameters())):
                    record |= pace.read()
                    record |= learner.health(result.last, step, step / total_steps)
                display.note(record)
                record |= _observe(due, step, strategy, display)
                recorder.log(step, record, at_start if step == 1 else {})
            display.advance(step)
            if logged or save_owed or stopping:
                healthy = watch.check(step)
                # A checkpoint amid faulty steps would push a good one out, so it waits.
                if (save_owed and healthy) or stopping or last:
                    with pace.saving():
                        recorder.save(step, pace.seconds, wait=stopping or last)
                    save_owed = False

    if step < total_steps and processes.is_main:
        logger.warning(
            f"Stopped after step {step} of {total_steps}, and saved in {folder.path}. "
            "To continue, give the same command again."
        )
    failures = compiler.failures if compiler else ()
    return LoopResult(step, step == total_steps, int(skips.total), pace.seconds, failures)


def _figures(
    result: StepResult, schedules: Schedules, step: int, learner: Learner
) -> dict[str, float]:
    figures = {
        "loss": result.loss.item(),
        "grad_norm": result.grad_norm.item(),
        "lr": schedules.lr(step),
        "weight_decay": schedules.weight_decay(step),
    }
    if learner.teacher is not None:
        figures["teacher_momentum"] = schedules.momentum(step)
    return figures


def _observe(
    monitors: Sequence[Monitor], step: int, strategy: Strategy, display: Display
) -> dict[str, float]:
    if not monitors:
        return {}
    with strategy.whole(), compiling(None):
        figures = {name: value for monitor in monitors for name, value in monitor(step).items()}
    display.announce(step, figures)
    return figures
