"""Records what one GPU does with MTE: `mte check`, speed against the peer, MTE's cost and memory.

docs/performance.md explains the figures. The JSON is written again after every stage. The compiled
sides start together, beside the check, and need about 40 GB; `--divide` lowers that.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

# A library that asks for a GPU while it is imported would otherwise spoil CUDA for every fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from speed import ours, peer
from speed.bench import Bench, describe_machine
from speed.command import parse, parser_with_paths, positive, ready_to_fork, write
from speed.contest import Clock, Loop, Order, Side, alternate, in_child, summary

from mte.recipe.loading import Recipe
from mte.workflows.check import run_checks
from mte.workflows.pretrain.cost import matrix_product_rate

Results = dict[str, Any]

BATCHES = {"vits": 64, "cifar10": 512}
# Each figure is the first side's images a second over the second's.
RATIOS = {
    "default_over_peer": ("ours, compiled", "peer, eager", "with_loading"),
    "eager_over_peer": ("ours, eager", "peer, eager", "step_alone"),
    "compiled_over_peer": ("ours, compiled", "peer, compiled", "step_alone"),
    "eager_over_peer_with_loading": ("ours, eager", "peer, eager", "with_loading"),
    "compiled_over_peer_with_loading": ("ours, compiled", "peer, compiled", "with_loading"),
    "mte_cost_eager": ("ours, eager", "mte, eager", "step_alone"),
    "mte_cost_compiled": ("ours, compiled", "mte, compiled", "step_alone"),
    "cuda_graph_gain": ("replayed, compiled", "ours, compiled", "step_alone"),
}
TINY = {
    "backbone": {"dim": 24, "depth": 1, "heads": 2, "patch_size": 8},
    "objective": {"hidden_dim": 16, "bottleneck_dim": 8, "prototypes": 32},
    "views": {"size": 16, "local_size": 8},
    "train.batch_size": 4,
}


def recipes(bench: Bench, arguments: argparse.Namespace, **keys: Any) -> dict[str, Recipe]:
    """DINO with ten crops of photographs, which are too many to cache, and with two of CIFAR-10."""
    sizes = {name: max(2, batch // arguments.divide) for name, batch in BATCHES.items()}
    keys |= TINY if arguments.tiny else {}
    cached = {"train.batch_size": sizes["cifar10"], "data.cache_mb": 2048}
    return {
        "vits": bench.vits("dino", local_views=8, batch=sizes["vits"], mte=False, **keys),
        "cifar10": bench.small("dino", **cached | keys),
    }


def loops(bench: Bench, arguments: argparse.Namespace) -> Iterator[tuple[str, str, Loop]]:
    """The data's name, the side's, and its loop."""
    workers = 0 if arguments.tiny else max(bench.cores - 1, 1)
    for data, recipe in recipes(bench, arguments).items():
        yield data, "ours", bench.ours(recipe)
        yield data, "peer", partial(peer.train, recipe, bench.device, workers, 1)
    for data, recipe in recipes(bench, arguments, **{"mte.enabled": True}).items():
        yield data, "mte", bench.ours(recipe)
    if bench.compile and bench.on_gpu:  # where launching kernels takes the largest share
        replayed = recipes(bench, arguments, **{"train.cuda_graphs": True})["cifar10"]
        yield "cifar10", "replayed", bench.ours(replayed)


def check(device: Any, trials: int | None) -> list[Results]:
    """Its `pace` is measured while the sides compile, and so says little."""
    with closing(run_checks(device)) as findings:
        return [asdict(finding) for finding in islice(findings, trials)]


def time_sides(bench: Bench, sides: Mapping[str, Side], batch: int) -> Results:
    repeats = bench.repeats or 3
    alone = alternate(sides, replace(bench.order, turns=3, loading=False), repeats)
    # This uses up what the workers made meanwhile, and takes ours through CIFAR-10's first epoch.
    for name, side in sides.items():
        side.run(Order(turns=3) if name == "peer" else Order(turns=10))
    loaded = alternate(sides, bench.order, repeats)
    return {
        name: {
            "step_alone": summary(alone[name], batch),
            "with_loading": summary(loaded[name], batch),
        }
        for name in sides
    }


def measure_mode(bench: Bench, arguments: argparse.Namespace, results: Results) -> None:
    """A side that fails is recorded, and the others are measured all the same."""
    mode = "compiled" if bench.compile else "eager"
    with ExitStack() as stack:
        sides: dict[str, dict[str, Side]] = {data: {} for data in BATCHES}
        for data, name, loop in loops(bench, arguments):
            side = Side(lambda parent, loop=loop: loop(Clock(parent)))  # type: ignore[misc]
            sides[data][name] = stack.enter_context(closing(side))
        if bench.compile:
            trials = 1 if arguments.tiny else None
            results["check"] = in_child(partial(check, bench.device.type, trials))
            write(arguments.json, results)
        for data, named in sides.items():
            for name, side in list(named.items()):
                try:
                    side.answer()
                    side.run(Order(turns=3, loading=False))  # in which a CUDA graph is recorded
                except ChildProcessError as error:
                    results["errors"][f"{data}: {name}, {mode}"] = str(error)
                    del named[name]
        for data, recipe in recipes(bench, arguments).items():
            timed = time_sides(bench, sides[data], recipe.train.batch_size)
            results["sides"][data] |= {f"{name}, {mode}": each for name, each in timed.items()}
            write(arguments.json, results)


def figures(sides: Results, share_per_image: float) -> dict[str, float]:
    def pace(name: str, way: str = "step_alone") -> float:
        return sides[name][way]["images_per_second"]

    found = {
        figure: pace(over, way) / pace(under, way)
        for figure, (over, under, way) in RATIOS.items()
        if over in sides and under in sides
    }
    for mode in ("eager", "compiled"):
        if f"ours, {mode}" in sides:
            found[f"share_of_matrix_rate_{mode}"] = pace(f"ours, {mode}") * share_per_image
    return found


def measure(arguments: argparse.Namespace) -> int:
    """Returns the exit status: 1 if a trial of the check or a side failed."""
    start = time.perf_counter()
    try:
        machine = in_child(lambda: describe_machine("cpu" if arguments.tiny else "cuda"))
    except ChildProcessError as error:
        sys.exit(str(error).splitlines()[-1])
    device = torch.device(machine["device"])
    bench = Bench(arguments.cifar10, arguments.photos, device, machine["cores"])
    if arguments.tiny:
        bench = replace(bench, cores=1, repeats=1, round_seconds=0.01)
        torch.compiler.set_stance(force_backend="eager")
    dtype = torch.bfloat16 if bench.on_gpu else torch.float32
    rate = in_child(partial(matrix_product_rate, device, dtype))
    results: Results = {"machine": machine, "tiny": arguments.tiny, "matrix_tflops": rate / 1e12}
    results |= {"figures": {}, "errors": {}, "sides": {data: {} for data in BATCHES}}
    for compile in (False, True):  # the quick one first, in case time runs out
        measure_mode(replace(bench, compile=compile), arguments, results)
    for data, recipe in recipes(bench, arguments).items():
        flops = 1e9 * in_child(partial(ours.gigaflops, recipe))["step"]
        results["figures"][data] = figures(results["sides"][data], flops / rate)
        results["sides"][data]["batch"] = recipe.train.batch_size
        for name, figure in results["figures"][data].items():
            print(f"{data:10}{name:34}{figure:7.3f}")
    write(arguments.json, results | {"seconds": time.perf_counter() - start})
    failed = {each["name"]: each["detail"] for each in results["check"] if not each["passed"]}
    for name, detail in (failed | results["errors"]).items():
        print(f"{name} failed:\n{detail}", file=sys.stderr)
    return int(bool(failed or results["errors"]))


if __name__ == "__main__":
    parser = parser_with_paths(__doc__)
    parser.add_argument("--divide", type=positive, default=1, help="divides the batches")
    parser.add_argument(
        "--tiny", action="store_true", help="try the command on a CPU; the figures mean nothing"
    )
    parsed = parse(parser)
    with ready_to_fork():
        sys.exit(measure(parsed))
