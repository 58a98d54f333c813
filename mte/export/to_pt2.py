"""A `torch.export` program with a dynamic batch."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from mte.core.errors import UserError
from mte.export.formats import (
    GraphFormat,
    Usage,
)
from mte.models.encoder import EXPORT_KEY, Encoder

DYNAMIC_BATCH = ({0: Dim("batch")},)
_RECORD = f"{EXPORT_KEY}.json"


class Pt2(GraphFormat):
    name = "pt2"

    def write(self, encoder: Encoder, folder: Path, record: Mapping[str, Any]) -> dict[str, Any]:
        with (folder / "model.pt2").open("wb") as file:
            torch.export.save(trace(encoder), file, extra_files={_RECORD: json.dumps(record)})
        return {}

    def usage(self, encoder: Encoder, path: Path) -> Usage:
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


def trace(encoder: Encoder) -> ExportedProgram:
    # Two images, because a batch of one would be taken for a constant.
    images = torch.zeros(2, encoder.preprocessing.channels, *encoder.preprocessing.image_size)
    try:
        program = torch.export.export(encoder.backbone, (images,), dynamic_shapes=DYNAMIC_BATCH)
    except Exception as error:  # users' own backbones and schemes can fail in any way
        raise untraceable(encoder, "torch.export", error) from None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this installation
    return program


def untraceable(encoder: Encoder, tool: str, error: Exception) -> UserError:
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return UserError(
        f"{tool} cannot turn '{encoder.spec.backbone.name}' with position "
        f"{','.join(encoder.spec.backbone.position)} into a graph for any batch size: {reason}\n"
        "Try another --format, or use the backbone through mte.load_backbone."
    )
