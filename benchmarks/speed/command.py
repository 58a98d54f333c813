"""What the benchmarks' commands share: their data, their process and their file."""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from mte.cli.process import keep_freed_memory

FORMAT_VERSION = 1
# Imported once here, instead of in every forked side.
_SLOW_IMPORTS = ("datasets", "torch._dynamo", "mte.workflows.export")


def parser_with_paths(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--cifar10", type=Path, required=True, metavar="DIR", help="holds train.parquet")
    add("--photos", type=Path, required=True, metavar="DIR", help="full-size JPEGs, nothing else")
    add("--json", type=Path, required=True, metavar="FILE", help="replaced if it exists")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    for needed in (arguments.cifar10 / "train.parquet", arguments.photos, arguments.json.parent):
        if not needed.exists():
            parser.error(f"there is nothing at {needed}. Check the path.")
    return arguments


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number from 1 up")
    return int(text)


@contextmanager
def ready_to_fork() -> Iterator[None]:
    keep_freed_memory()  # as the `mte` command does, here for every side
    for module in _SLOW_IMPORTS:
        import_module(module)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the sides are ended too
    with tempfile.TemporaryDirectory() as scratch:
        # The compiler's cache would otherwise go there too, and be lost.
        import_module("torch._inductor.runtime.cache_dir_utils").cache_dir()
        tempfile.tempdir = scratch  # sides are killed, and cannot tidy up
        yield


def write(path: Path, results: dict[str, Any]) -> None:
    unfinished, results = path.with_name(f".{path.name}.part"), _rounded(results)
    unfinished.write_text(json.dumps({"format_version": FORMAT_VERSION} | results, indent=2) + "\n")
    unfinished.replace(path)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
