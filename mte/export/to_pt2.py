"""A `torch.export` program with a dynamic batch."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from mte.core.errors import UserError
from mte.export.manifest import KEY
from mte.export.subject import GraphFormat, Subject, Usage

DYNAMIC_BATCH = ({0: Dim("batch")},)
_RECORD = f"{KEY}.json"


class Pt2(GraphFormat):
    name = "pt2"

    def write(self, subject: Subject, folder: Path, record: Mapping[str, Any]) -> dict[str, Any]:
        with (folder / "model.pt2").open("wb") as file:
            torch.export.save(trace(subject), file, extra_files={_RECORD: json.dumps(record)})
        return {}

    def usage(self, subject: Subject, path: Path) -> Usage:
        return Usage(
            "import torch",
            f"model = torch.export.load({str(path)!r}).module()",
            "features = model(torch.from_numpy(images))",
        )

    def holds_record(self, path: Path) -> bool:
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{_RECORD}") for name in archive.namelist())


def trace(subject: Subject) -> ExportedProgram:
    # Two images, because a batch of one would be taken for a constant.
    images = torch.zeros(2, subject.preprocessing.channels, *subject.image_size)
    try:
        program = torch.export.export(subject.backbone, (images,), dynamic_shapes=DYNAMIC_BATCH)
    except Exception as error:  # users' own backbones and schemes can fail in any way
        raise untraceable(subject, "torch.export", error) from None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this installation
    return program


def untraceable(subject: Subject, tool: str, error: Exception) -> UserError:
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return UserError(
        f"{tool} cannot turn '{subject.config.name}' with position "
        f"{','.join(subject.config.position)} into a graph for any batch size: {reason}\n"
        "Try another --format, or use the backbone through mte.load_backbone."
    )
