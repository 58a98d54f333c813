"""Trains for many steps, and checks that the resident memory stays flat.

python scripts/stress_memory.py --out SCRATCH [--steps 5000] [key=value ...]
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ALLOWED_GROWTH = 0.02  # from the second tenth of the run to the last


def logged_steps(run: Path) -> int:
    metrics = run / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--recipe", default="tiny/moby")
    parser.add_argument("--steps", type=int, default=5000)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists; name a new folder")
    command = [sys.executable, "-m", "mte", "pretrain", arguments.recipe, "--out", arguments.out]
    command += ["data.train=builtin:fashion-mnist#test", f"train.steps={arguments.steps}"]
    command += ["train.log_every=1", "train.checkpoint_every=100", *arguments.overrides]

    tenths: list[list[float]] = [[] for _ in range(10)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                main_process = psutil.Process(process.pid)
                family = [main_process, *main_process.children(recursive=True)]
                megabytes = sum(member.memory_info().rss for member in family) / 1e6
                if 0 < (step := logged_steps(arguments.out)) < arguments.steps:
                    tenths[10 * step // arguments.steps].append(megabytes)
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"The run ended with status {process.returncode}.")
    if not all(tenths):
        sys.exit("The run was too short to measure. Give more --steps.")

    medians = [statistics.median(samples) for samples in tenths]
    print("Resident MB in each tenth of the run:", " ".join(f"{size:.1f}" for size in medians))
    growth = medians[-1] / medians[1] - 1
    print(f"Growth from the second tenth to the last: {growth:+.2%}")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
