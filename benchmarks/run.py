"""Training speed against a loop on lightly and timm, and the cost of MTE, on a CPU or one GPU.

docs/performance.md explains each row. The JSON maps a row's name to its figure, and holds the rest
under `details`. It is written again after every row.
"""

import argparse
import os
import sys
import time
from typing import Any

# A library that asks for a GPU while it is imported would otherwise spoil CUDA for every fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from speed.bench import Bench, describe_machine
from speed.command import parse, parser_with_paths, positive, ready_to_fork, write
from speed.contest import in_child
from speed.rows import ROWS


def parse_arguments() -> argparse.Namespace:
    parser = parser_with_paths(__doc__)
    add = parser.add_argument
    add("--only", default=",".join(ROWS), metavar="NAME,...", help=f"of {', '.join(ROWS)}")
    add("--repeats", type=positive, help="timed rounds of each side (5; 3 for ViT-S on a CPU)")
    add("--round-seconds", type=float, help="the least length of a round (1; 0.5 on a GPU)")
    add("--batch-multiplier", type=positive, default=1, help="multiplies every row's batch")
    add("--compile", action="store_true", help="compile our pass, and the peer's blocks")
    add("--device", choices=["auto", "cpu"], default="auto")
    arguments = parse(parser)
    arguments.only = list(dict.fromkeys(name.strip() for name in arguments.only.split(",")))
    if unknown := [name for name in arguments.only if name not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. Choose from: {', '.join(ROWS)}.")
    return arguments


def measure(arguments: argparse.Namespace) -> int:
    """Returns the exit status: 1 if a row failed. The others are measured all the same."""
    machine = in_child(lambda: describe_machine(arguments.device))
    names = ("compile", "batch_multiplier", "repeats", "round_seconds")
    settings = {name: getattr(arguments, name) for name in names}
    device = torch.device(machine["device"])
    bench = Bench(arguments.cifar10, arguments.photos, device, machine["cores"], **settings)
    figures: dict[str, float] = {}
    details: dict[str, Any] = {}
    about = {"machine": machine, "settings": settings}
    for name in arguments.only:
        start = time.perf_counter()
        try:
            row = ROWS[name](bench)
        except ChildProcessError as error:
            row = {"error": str(error)}
            print(f"{name} failed:\n{error}", file=sys.stderr, flush=True)
        else:
            figures[name] = row["figure"]
            low, high = row["spread"]
            print(f"{name:24}{row['figure']:7.3f}  ({low:.3f} to {high:.3f})", flush=True)
        details[name] = row | {"row_seconds": time.perf_counter() - start}
        write(arguments.json, figures | about | {"details": details})
    return int(len(figures) < len(details))


if __name__ == "__main__":
    parsed = parse_arguments()
    with ready_to_fork():
        sys.exit(measure(parsed))
