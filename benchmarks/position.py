"""Time and peak memory of a ViT training step under each position scheme, against `learned`.

    python benchmarks/position.py [--batch N] [--json FILE]

A step is the forward pass over all tokens, the backward pass and AdamW: in float32 on a CPU, and
in bf16 on a GPU. A scheme and `learned` take turns as the sides of `run.py` do.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU spoils CUDA for forks

import torch
from speed.contest import Clock, Order, in_child, race, ratio, started
from torch.profiler import ProfilerActivity, profile

from mte.backbones.config import BackboneConfig
from mte.cli.process import keep_freed_memory
from mte.models.building import BackboneSpec, build_backbone

LEARNED = ("learned", {})
# By label: the schemes, and their options.
CASES = {
    **{name: (name, {}) for name in ("none", "sincos", "rope", "lape", "pvg", "mpvg", "peg")},
    "peg-5": ("peg", {"peg": {"blocks": 5}}),
    **{name: (name, {}) for name in ("cpe", "sape2", "learned,sape2", "cope")},
    "cope-axial": ("cope", {"cope": {"axial": True}}),
}


class Step:
    def __init__(self, position: str, options: dict, arguments: argparse.Namespace) -> None:
        size, self.device = (arguments.size, arguments.size), torch.device(arguments.device)
        config = BackboneConfig(position=position, depth=arguments.depth)
        self.backbone = build_backbone(
            BackboneSpec(backbone=config, position=options, image_size=size)
        ).to(self.device)
        if arguments.compile:
            for block in self.backbone.repeated_blocks():
                block.compile()
        self.optimizer = torch.optim.AdamW(self.backbone.parameters(), lr=1e-5, fused=True)
        self.images = torch.randn(arguments.batch, 3, *size, device=self.device)
        self.target = torch.randn(self.backbone.dim, device=self.device)

    def __call__(self) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            tokens = self.backbone.encode(self.images)
        ((tokens.global_token + tokens.patches.mean(1)) @ self.target).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak_bytes(self) -> int:
        """Tensors only: the weights, Adam's two moments, and the most that a step adds."""
        self()
        held = 3 * sum(parameter.nbytes for parameter in self.backbone.parameters())
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self()
            return held + torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            self()
        events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        return held + int(torch.tensor(changes).cumsum(0).max())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" ".join(CASES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="8 on a CPU, 256 on a GPU")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile each block")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    arguments.batch = arguments.batch or (8 if arguments.device == "cpu" else 256)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {' '.join(sorted(unknown))}")
    return arguments


def repeat(case: tuple[str, dict], arguments: argparse.Namespace, clock: Clock) -> None:
    keep_freed_memory()  # as the `mte` command does
    step = Step(*case, arguments)
    for _ in clock.steps():
        step()


def peak_bytes(case: tuple[str, dict], arguments: argparse.Namespace) -> int:
    return in_child(lambda: Step(*case, arguments).peak_bytes())


def main() -> None:
    arguments = parse_arguments()
    torch._dynamo.config.recompile_limit = 64
    on_gpu = arguments.device != "cpu"
    memory, results = peak_bytes(LEARNED, arguments), {}
    print(f"learned: {memory / 2**20:.0f} MiB, batch {arguments.batch}")
    with started({"learned": partial(repeat, LEARNED, arguments)}, together=False) as baseline:
        for label in arguments.cases:
            with started({label: partial(repeat, CASES[label], arguments)}, together=False) as side:
                rounds = race(baseline | side, Order(seconds=0.5), arguments.rounds, on_gpu)
            time = ratio(rounds[label], rounds["learned"])
            peak, (low, high) = peak_bytes(CASES[label], arguments) / memory, time["spread"]
            results[label] = {"time": time["figure"], "range": [low, high], "memory": peak}
            print(
                f"{label:14} time {time['figure']:.2f}× ({low:.2f}–{high:.2f})  memory {peak:.2f}×",
                flush=True,
            )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
