"""Kills one run at random moments, and checks that it ends as an uninterrupted one does.

    python scripts/stress_kills.py --out SCRATCH [--kills 30] [key=value ...]

Some kills come during start-up, and some are aimed at a checkpoint that is being written.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from mte.engine.run.checkpoints import list_checkpoints
from mte.engine.run.metrics import read_records
from mte.workflows.pretrain.pretrain import pretrain

STEPS_PER_KILL = 8


def start(recipe: str, settings: list[str], run: Path) -> multiprocessing.process.BaseProcess:
    """Forked, which spares each restart the imports; this process itself never trains."""
    process = multiprocessing.get_context("fork").Process(
        target=pretrain, args=(recipe, settings), kwargs={"out": run}
    )
    process.start()
    return process


def finish(process: multiprocessing.process.BaseProcess) -> None:
    process.join()
    if process.exitcode:
        sys.exit(f"A run ended with status {process.exitcode}.")


def logged_steps(run: Path) -> int:
    return len(read_records(run / "metrics.jsonl"))


def is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".*"))


def differences(run: Path, reference: Path) -> list[str]:
    ours, theirs = (load_file(list_checkpoints(r / "checkpoints")[-1]) for r in (run, reference))
    found = [name for name in theirs if not torch.equal(ours[name], theirs[name])]
    curves = [
        [(r["step"], r["loss"], r["grad_norm"]) for r in read_records(folder / "metrics.jsonl")]
        for folder in (run, reference)
    ]
    weights = [(folder / "backbone/model.safetensors").read_bytes() for folder in (run, reference)]
    found += ["metrics.jsonl"] if curves[0] != curves[1] else []
    return found + (["backbone"] if weights[0] != weights[1] else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--recipe", default="tiny/ibot")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists; name a new folder")
    steps = STEPS_PER_KILL * (arguments.kills + 1)
    settings = ["data.train=builtin:fashion-mnist#test", "backbone.drop_path=0.2", "data.workers=0"]
    settings += [f"train.steps={steps}", "train.checkpoint_every=2", *arguments.overrides]
    run, reference = arguments.out / "killed", arguments.out / "straight"
    finish(start(arguments.recipe, settings, reference))

    chance, inside_saves = random.Random(arguments.seed), 0
    for kill in range(1, arguments.kills + 1):
        process = start(arguments.recipe, settings, run)
        # One kill in five comes during start-up, and the others a few steps into training.
        target = 0 if chance.random() < 0.2 else logged_steps(run) + chance.randint(1, 6)
        while process.is_alive() and logged_steps(run) < target:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.1 if target else 1))
        aims_at_save = target > 0 and chance.random() < 0.4
        while aims_at_save and process.is_alive() and not is_saving(run):
            time.sleep(0.0005)
        if not process.is_alive() or process.pid is None:
            sys.exit(f"The run ended by itself before kill {kill}, with status {process.exitcode}.")
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        inside_saves += target > 0 and is_saving(run)
        print(f"kill {kill} at step {logged_steps(run)}", flush=True)
    finish(start(arguments.recipe, settings, run))

    if found := differences(run, reference):
        sys.exit(f"The killed run differs in: {', '.join(found)}")
    print(f"Identical after {arguments.kills} kills in {steps} steps; {inside_saves} cut a save.")


if __name__ == "__main__":
    main()
