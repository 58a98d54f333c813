"""The cost of k-NN against its own matrix products, and of the probe's grid against a feature pass.

python benchmarks/evaluation.py knn
python benchmarks/evaluation.py probe --images 2000 --classes 1000
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import product

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU spoils CUDA for forks

import torch
from speed.contest import Clock, Order, in_child, race, started

from mte.backbones.config import BackboneConfig
from mte.core.preprocessing import Preprocessing
from mte.engine.parallel.launch import start_processes
from mte.evaluation.features import default_batch_size, frozen
from mte.evaluation.heads import ProbeFeatures
from mte.evaluation.knn import BANK_BLOCK, QUERY_BLOCK, knn_rankings
from mte.evaluation.linear import accuracy
from mte.evaluation.probe import ProbeConfig, fit_cached, split_training
from mte.models.building import BackboneSpec, build_backbone


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def knn(options: argparse.Namespace) -> dict[str, float]:
    """The search and its bare products take turns as the sides of `run.py` do."""

    def side(searches: bool, clock: Clock) -> None:
        device = start_processes(options.device).device
        bank = torch.randn(options.bank, options.dim)
        queries = torch.randn(options.queries, options.dim)
        labels = torch.randint(options.classes, (options.bank,))
        if not searches:
            bank, queries = bank.to(device), queries.to(device)
            room = torch.zeros(QUERY_BLOCK * BANK_BLOCK, device=device)
        # The first round is idle, to read the memory that the features take.
        for step, _ in enumerate(clock.steps()):
            if step < 2:
                knn_rankings(bank[:8].cpu(), labels[:8], queries[:8].cpu(), device=device)
            elif searches:
                knn_rankings(bank, labels, queries, device=device, ks=(10, 20, 100, 200))
            else:
                for keys, asked in product(bank.split(BANK_BLOCK), queries.split(QUERY_BLOCK)):
                    scores = room[: len(asked) * len(keys)].view(len(asked), -1)
                    torch.mm(asked, keys.T, out=scores)

    on_gpu = in_child(lambda: start_processes(options.device).device.type == "cuda")
    with started({"knn": partial(side, True), "products": partial(side, False)}, False) as sides:
        rounds = race(sides, Order(), 2, on_gpu)
    (idle, search), (_, products) = rounds["knn"], rounds["products"]
    return {
        "extra_gb": search.peak_gb - idle.peak_gb,
        "knn_s": search.seconds,
        "products_s": products.seconds,
        "ratio": search.seconds / products.seconds,
    }


def probe(options: argparse.Namespace) -> dict[str, float]:
    """The pass reads no files, which only makes it cheaper and the ratio stricter."""
    device = start_processes(options.device).device
    size = (options.image_size, options.image_size)
    spec = BackboneSpec(backbone=BackboneConfig(), position={}, image_size=size, channels=3)
    model = ProbeFeatures(build_backbone(spec)).to(device)
    preprocessing = Preprocessing(image_size=size, mean=(0, 0, 0), std=(1, 1, 1))
    batches = torch.arange(options.images).split(default_batch_size(preprocessing, device))
    parts: list[torch.Tensor] = []

    def extract() -> None:
        for batch in batches:
            parts.append(model(torch.randn(len(batch), 3, *size, device=device)).cpu())

    with frozen(model, device):
        model(torch.zeros(1, 3, *size, device=device))
        one_pass = seconds(extract, device)
    features, labels = torch.cat(parts), torch.arange(options.images) % options.classes
    config = ProbeConfig()
    kept, held = map(torch.from_numpy, split_training(labels.numpy(), config))
    columns = model.columns(features.shape[1])
    grid = seconds(
        lambda: fit_cached(
            features,
            labels,
            (kept, held),
            columns,
            options.classes,
            config,
            score=accuracy,
            device=device,
        ),
        device,
    )
    heads = len(columns) * len(config.rates)
    return {"heads": heads, "feature_pass_s": one_pass, "grid_s": grid, "ratio": grid / one_pass}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["knn", "probe"])
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--bank", type=int, default=1_280_000, help="knn")
    parser.add_argument("--queries", type=int, default=10_000, help="knn")
    parser.add_argument("--dim", type=int, default=384, help="knn")
    parser.add_argument("--images", type=int, default=2000, help="probe")
    parser.add_argument("--image-size", type=int, default=224, help="probe")
    options = parser.parse_args()
    torch.manual_seed(0)
    figures = {"knn": knn, "probe": probe}[options.measure](options)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
