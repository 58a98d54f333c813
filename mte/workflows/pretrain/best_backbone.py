"""Keeps the best backbone of a run that starts from weights, which it can make worse."""

import logging
from pathlib import Path
from typing import Any

import torch

from mte.core.collectives import process_index
from mte.core.files import as_json, read_json, staged
from mte.engine.parallel.launch import on_main
from mte.evaluation.monitor import KnnMonitor
from mte.models.encoder import Encoder, read_encoder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class BestBackbone:
    """`RUN/best` holds the trained weights with the highest k-NN score. All processes call it."""

    def __init__(self, run: Path, knn: KnnMonitor, device: torch.device) -> None:
        self._folder, self._knn, self._device = run / "best", knn, device
        self._best: tuple[int, float] | None = None  # its step and its score

    def offer(self, encoder: Encoder, step: int, score: float) -> None:
        best = self._standing()
        if best is None or score > best[1]:
            on_main(lambda: self._save(encoder, step))
            self._best = step, score

    def conclude(self, summary: dict[str, Any], weights: str) -> dict[str, Any]:
        """Says which weights to use, and returns the keys to add to the summary."""
        if (best := self._standing()) is None:  # it was deleted, or never scored in training
            return {}
        (step, score), start = best, summary.get("knn_start")
        if start is not None and start >= score and process_index() == 0:
            logger.warning(
                f"The starting weights remain the best: k-NN {start:.1f}%, against at most "
                f"{score:.1f}% after training (step {step}). Keep using {weights}, or try again "
                "with a lower optimizer.lr or more optimizer.frozen_blocks."
            )
        elif score > summary["knn_end"]:
            logger.info(
                f"k-NN was highest at step {step} ({score:.1f}%). "
                f"That backbone is in {self._folder}"
            )
        return {"knn_best": score, "best_step": step}

    def _standing(self) -> tuple[int, float] | None:
        if self._best is None and on_main(self._folder.is_dir):
            path = self._folder / "step.json"
            stored = read_json(path, FORMAT_VERSION)
            # Scored again, because a continued run may have other validation images.
            backbone = read_encoder(self._folder / "backbone").backbone.to(self._device)
            self._best = stored["step"], self._knn(backbone)
        return self._best

    def _save(self, encoder: Encoder, step: int) -> None:
        with staged(self._folder) as new:
            new.mkdir()
            encoder.save(new / "backbone")
            (new / "step.json").write_text(
                as_json({"format_version": FORMAT_VERSION, "step": step})
            )
