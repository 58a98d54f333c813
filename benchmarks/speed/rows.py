"""The measures. Each returns its details, in which `figure` is the one number that it is about."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from operator import truediv
from typing import Any

import timm
import torch

import mte
from mte.core.objective import Objective
from mte.data.sources import open_source
from mte.evaluation.features import ReadingConfig, extract_features
from mte.objectives import OBJECTIVES
from mte.recipe.catalogue import shipped_recipes
from mte.recipe.loading import Recipe

from . import counting, exported, ours, peer, views, waiting
from .bench import EPOCH, Bench
from .contest import (
    Clock,
    Order,
    Round,
    alternate,
    figure_of,
    in_child,
    interleave,
    race,
    ratio,
    started,
    summary,
)

Details = dict[str, Any]


def small(objective: str, bench: Bench) -> Details:
    return _against_peer(bench, bench.small(objective), heavy=False)


def vits(objective: str, bench: Bench) -> Details:
    recipe = bench.vits(objective, local_views=8, batch=8, mte=False)
    return _against_peer(bench, recipe, heavy=True)


def in_bf16(row: Callable[[Bench], Details], bench: Bench) -> Details:
    return row(replace(bench, bf16=True))


def utilisation(bench: Bench) -> Details:
    recipe = bench.vits("dino", local_views=8, batch=8, mte=False)
    batch, gigaflops = recipe.train.batch_size, _gigaflops(recipe)["step"]
    side, dtype = (8192, torch.bfloat16) if bench.on_gpu else (2048, torch.float32)
    products = batch * gigaflops * 1e9 / (2 * side**3)  # that hold one step's arithmetic
    # On a CPU both sides' steps should last about as long, to meet the same disturbances.
    repeats = 1 if bench.on_gpu else round(products)

    def multiply(clock: Clock) -> None:
        torch.set_num_threads(bench.cores)
        matrix, product = torch.randn(2, side, side, device=bench.device, dtype=dtype)
        for _ in clock.steps():
            for _ in range(repeats):
                torch.mm(matrix, matrix, out=product)

    rounds = bench.compare({"ours": bench.ours(recipe), "products": multiply}, heavy=True)
    at_that_rate = [replace(r, seconds=r.seconds * products / repeats) for r in rounds["products"]]
    rate = summary(at_that_rate, batch)["images_per_second"] * gigaflops
    figures = {"gflops_per_image": gigaflops, "matrix_product_gflops_per_second": rate}
    return ratio(at_that_rate, rounds["ours"]) | figures | {"ours": summary(rounds["ours"], batch)}


def on_one_core(
    our_loop: Callable[[Recipe, Clock], None],
    peer_loop: Callable[[Recipe, Clock], None],
    bench: Bench,
) -> Details:
    recipe = bench.vits("dino", local_views=8, batch=8, mte=False)
    loops = {"ours": partial(our_loop, recipe), "peer": partial(peer_loop, recipe)}
    with started(loops, together=False) as sides:
        # Photographs differ in size, so both sides take the same ones in each round.
        order = Order(turns=max(24 // recipe.train.batch_size, 1))
        rounds = interleave(sides, order, bench.repeats or 5)
    return ratio(rounds["peer"], rounds["ours"], "cpu_seconds") | _summaries(rounds, recipe)


def mte_overhead(objective: str, local_views: int, batch: int, bench: Bench) -> Details:
    recipes = {
        name: bench.vits(objective, local_views=local_views, batch=batch, mte=name == "on")
        for name in ("on", "off")
    }
    rounds = bench.compare({name: bench.ours(r) for name, r in recipes.items()}, heavy=True)
    details = ratio(rounds["on"], rounds["off"]) | _summaries(rounds, recipes["on"])
    counts = {name: _gigaflops(recipe) for name, recipe in recipes.items()}
    flops = {part: count / counts["off"][part] for part, count in counts["on"].items()}
    return details | {"flops_ratio": flops, "gflops_per_image": counts}


def mte_overhead_cifar10(bench: Bench) -> Details:
    """Of all of MTE. The figure is that of the dearest recipe."""
    with_mte = [name for name, kind in OBJECTIVES.items() if issubclass(kind, Objective)]
    names = [name for name in with_mte if f"cifar10/{name}" in shipped_recipes()]
    keys = {True: {"mte.enabled": True, "mte.cls_tokens": 4}, False: {"mte.enabled": False}}
    recipes = {
        f"{name} {enabled}": bench.on_cifar10(f"cifar10/{name}", keys[enabled])
        for name in names
        for enabled in (True, False)
    }
    rounds = bench.compare({key: bench.ours(recipe) for key, recipe in recipes.items()})
    details = {}
    for name in names:
        pair = {"on": rounds[f"{name} True"], "off": rounds[f"{name} False"]}
        details[name] = ratio(pair["on"], pair["off"]) | _summaries(pair, recipes[f"{name} True"])
    dearest = max(details.values(), key=lambda each: each["figure"])
    return {"figure": dearest["figure"], "spread": dearest["spread"], **details}


def operator_calls(bench: Bench) -> Details:
    """With a worker, as on a GPU. The figure leaves out views."""
    keys = {"local_views": 8, "batch": 8, "mte": True, "data.workers": 1}
    recipe = bench.vits("dino", **keys)
    counts = in_child(partial(counting.operator_calls, recipe, bench.cores))
    return figure_of([sum(counts["calls"].values())]) | counts


def head_memory(bench: Bench) -> Details:
    """Compiled ÷ not, behind a backbone of one block and one patch, which needs next to nothing."""
    keys = {"local_views": 8, "batch": 8, "mte": True, "backbone.depth": 1}
    keys |= {"views.size": 16, "views.local_size": 16}
    gigabytes = {}
    for name, compile in (("compiled_gb", True), ("uncompiled_gb", False)):
        recipe = replace(bench, compile=compile).vits("dino", **keys)
        gigabytes[name] = in_child(partial(counting.pass_gb, recipe, bench.cores))
    return figure_of([truediv(*gigabytes.values())]) | gigabytes


def export(bench: Bench) -> Details:
    recipe = replace(bench, compile=False).vits("ibot", local_views=0, batch=8, mte=True)
    models = exported.models(in_child(partial(exported.export, recipe)))
    # At a batch of 8, a GPU would only show how fast Python launches its kernels.
    batch = recipe.train.batch_size * (8 if bench.on_gpu else 1)
    rounds = bench.compare(
        {
            name: partial(exported.infer, build, batch, bench.device, bench.cores)
            for name, build in models.items()
        }
    )
    counts = in_child(lambda: {name: exported.gigaflops(build) for name, build in models.items()})
    details = {name: summary(rounds[name], batch) | {"gflops": counts[name]} for name in models}
    details["load_backbone"] |= ratio(rounds["load_backbone"], rounds["stock"])
    flops = {"flops_ratio": counts["exported"] / counts["stock"]}
    return ratio(rounds["exported"], rounds["stock"]) | flops | details


def scaling(bench: Bench) -> Details:
    """A tiny model that logs every step, in which any cost that grows would show the soonest."""
    recipe = bench.on_cifar10("tiny/dino", {"data.workers": 0, "mte.enabled": False})
    repeats, order = bench.repeats or 5, Order(turns=10)
    short_steps = (repeats + 1) * order.turns
    loops = {"short": bench.ours(recipe, EPOCH // 10), "long": bench.ours(recipe, EPOCH)}
    with started(loops, together=bench.on_gpu) as sides:
        sides["long"].run(Order(turns=19 * short_steps))
        alternate(sides, order, 1)
        rounds = race(sides, order, repeats, bench.on_gpu)
    sizes = {"steps": [short_steps, 20 * short_steps], "images": [EPOCH // 10, EPOCH]}
    return ratio(rounds["long"], rounds["short"]) | sizes | _summaries(rounds, recipe)


def checkpoint(bench: Bench) -> Details:
    recipe = bench.vits("dino", local_views=0, batch=2, mte=True)
    first, *later = in_child(partial(waiting.checkpoint_seconds, recipe, 1 + (bench.repeats or 3)))
    shares = [each["held"] / each["whole"] for each in later]
    return figure_of(shares) | {"first": first, "later": later}


def busy_neighbour(bench: Bench) -> Details:
    cases = {
        "idle": (False, None),
        "busy": (True, None),
        "busy_unlimited": (True, waiting.USUAL_SPINS),
    }
    paces: dict[str, list[float]] = defaultdict(list)
    for _, name in product(range(bench.repeats or 3), cases):
        paces[name].append(in_child(partial(waiting.demo_pace, *cases[name])))
    return figure_of(list(map(truediv, paces["busy"], paces["idle"]))) | paces


def embed_bf16(bench: Bench) -> Details:
    def embed(precision: str, clock: Clock) -> None:
        torch.set_num_threads(bench.cores)
        keys = {"precision": precision, "device": "auto" if bench.on_gpu else "cpu"}
        model = timm.create_model("vit_small_patch16_224")
        encoder, source = mte.load_backbone(model).to(bench.device), open_source(bench.photos)
        for _ in clock.steps():
            extract_features(encoder, source, ReadingConfig(**keys))

    rounds = bench.compare({name: partial(embed, name) for name in ("fp32", "bf16")}, heavy=True)
    return ratio(rounds["fp32"], rounds["bf16"])


def _against_peer(bench: Bench, recipe: Recipe, heavy: bool) -> Details:
    """The peer's settings race for one round, and the winner is timed afresh against ours."""
    peers = {
        f"{workers} workers, {threads} threads": partial(
            peer.train, recipe, bench.device, workers, threads
        )
        for workers, threads in bench.peer_settings(heavy)
    }
    with started({"ours": bench.ours(recipe), **peers}, together=bench.on_gpu) as sides:
        bench.settle(sides, heavy)
        trial = Order(seconds=2 * bench.order.seconds)
        trials = race({name: sides[name] for name in peers}, trial, 1, bench.on_gpu)
        tried = {name: recipe.train.batch_size / done.seconds for name, (done,) in trials.items()}
        best = max(tried, key=tried.__getitem__)
        for name in peers.keys() - {best}:
            sides[name].close()
        rounds = bench.rounds({"ours": sides["ours"], "peer": sides[best]}, heavy)
    memory = rounds["ours"][-1].peak_gb / rounds["peer"][-1].peak_gb
    details = {"memory_ratio": memory, "peer_setting": best, "peer_trials": tried}
    return ratio(rounds["peer"], rounds["ours"]) | _summaries(rounds, recipe) | details


def _summaries(rounds: dict[str, list[Round]], recipe: Recipe) -> Details:
    batch = recipe.train.batch_size
    return {"batch": batch} | {name: summary(each, batch) for name, each in rounds.items()}


def _gigaflops(recipe: Recipe) -> dict[str, float]:
    return in_child(partial(ours.gigaflops, recipe))


ROWS: dict[str, Callable[[Bench], Details]] = {
    "small_dino": partial(small, "dino"),
    "small_mocov3": partial(small, "mocov3"),
    "vits_dino": partial(vits, "dino"),
    "vits_ibot": partial(vits, "ibot"),
    "small_dino_bf16": partial(in_bf16, partial(small, "dino")),
    "vits_dino_bf16": partial(in_bf16, partial(vits, "dino")),
    "vits_ibot_bf16": partial(in_bf16, partial(vits, "ibot")),
    "utilisation": utilisation,
    "loader": partial(on_one_core, views.our_loader, views.peer_loader),
    "mte_overhead": partial(mte_overhead, "ibot", 0, 16),
    "photometric": partial(on_one_core, views.our_photometric, views.peer_photometric),
    "mte_overhead_multicrop": partial(mte_overhead, "dino", 8, 8),
    "mte_overhead_multicrop_32": partial(mte_overhead, "dino", 8, 32),
    "mte_overhead_cifar10": mte_overhead_cifar10,
    "operator_calls": operator_calls,
    "head_memory": head_memory,
    "export": export,
    "scaling": scaling,
    "checkpoint": checkpoint,
    "busy_neighbour": busy_neighbour,
    "embed_bf16": embed_bf16,
}
