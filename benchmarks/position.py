"""Time and peak memory of a ViT training step under each position scheme, against `learned`.

    python benchmarks/position.py [--batch N] [--json FILE]

A step is the forward pass over all tokens, the backward pass and AdamW: in float32 on a CPU, and
in bf16 on a GPU. Each round times a scheme and `learned` in turn, so drift hits both alike.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from mte.backbones.config import BackboneConfig
from mte.workflows.backbone import BackboneSpec, build_backbone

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
        self()

    def __call__(self) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            tokens = self.backbone.encode(self.images)
        ((tokens.global_token + tokens.patches.mean(1)) @ self.target).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, steps: int, clock: Callable[[], float]) -> float:
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        start = clock()
        for _ in range(steps):
            self()
        wait()
        return (clock() - start) / steps

    def peak_bytes(self) -> int:
        """Tensors only: the weights, Adam's two moments, and the most that a step adds."""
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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="compile each block")
    parser.add_argument("--cpu-time", action="store_true", help="for a CPU that others share")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    arguments.batch = arguments.batch or (8 if arguments.device == "cpu" else 256)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {' '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch._dynamo.config.recompile_limit = 64
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    steps = 1 if arguments.device == "cpu" else 5
    baseline = Step("learned", {}, arguments)
    seconds, memory = baseline.seconds(steps, clock), baseline.peak_bytes()
    results = {"learned": {"seconds": seconds, "peak_bytes": memory}}
    print(f"learned: {seconds * 1e3:.0f} ms, {memory / 2**20:.0f} MiB, batch {arguments.batch}")
    for label in arguments.cases:
        step = Step(*CASES[label], arguments)
        ratios = [
            step.seconds(steps, clock) / baseline.seconds(steps, clock)
            for _ in range(arguments.rounds)
        ]
        median, peak = statistics.median(ratios), step.peak_bytes() / memory
        results[label] = {"time": median, "range": [min(ratios), max(ratios)], "memory": peak}
        print(
            f"{label:14} time {median:.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            f"  memory {peak:.2f}×",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
