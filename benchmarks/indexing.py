"""Time and memory to index a folder of many files, and the memory that a worker then copies.

    python benchmarks/indexing.py SCRATCH [--files 500000]

Makes empty files under SCRATCH and removes them again. The memory figures need Linux.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from mte.data.sources import Source, open_source

FORKS = multiprocessing.get_context("fork")


def make_files(root: Path, count: int, per_folder: int) -> None:
    for index in range(count):
        folder = root / f"class{index // per_folder:05}" if per_folder < count else root
        if index % per_folder == 0:
            folder.mkdir(exist_ok=True)
        (folder / f"n01440764_image_{index:08}.JPEG").touch()


def megabytes(file: str, field: str) -> float:
    text = Path("/proc/self", file).read_text()
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE))) / 1024


def in_child(function, *arguments):
    """In a process of its own, so that one measurement's memory does not hide the next one's."""
    results = FORKS.SimpleQueue()
    child = FORKS.Process(target=lambda: results.put(function(*arguments)))
    child.start()
    child.join()
    if child.exitcode:
        raise SystemExit(child.exitcode)
    return results.get()


def copied_by_worker(source: Source) -> float:
    before = megabytes("smaps", "Private_Dirty")
    for index in range(len(source)):
        source.stored(index)
    return megabytes("smaps", "Private_Dirty") - before


def measure(root: Path) -> dict[str, float]:
    before, start = megabytes("status", "VmRSS"), time.perf_counter()
    source = open_source(root)
    indexed = time.perf_counter()
    assert source.fingerprint
    return {
        "files": len(source),
        "index_seconds": round(indexed - start, 3),
        "fingerprint_seconds": round(time.perf_counter() - indexed, 3),
        "peak_mb": round(megabytes("status", "VmHWM") - before, 1),
        "worker_copied_mb": round(in_child(copied_by_worker, source), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--files", type=int, default=500_000)
    arguments = parser.parse_args()
    for layout in ("classes", "flat"):
        for count in (arguments.files // 10, arguments.files):
            with tempfile.TemporaryDirectory(dir=arguments.scratch) as root:
                make_files(Path(root), count, 500 if layout == "classes" else count)
                print(json.dumps({"layout": layout} | in_child(measure, Path(root))), flush=True)


if __name__ == "__main__":
    main()
