"""A `torch.export` program with a dynamic batch."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from mte.core.errors import UserError
from mte.export.formats import ExportedHead, GraphFormat, Usage, network_of, output_name
from mte.models.encoder import EXPORT_KEY, Encoder

DYNAMIC_BATCH = ({0: Dim("batch")},)
_RECORD = f"{EXPORT_KEY}.json"


class Pt2(GraphFormat):
    name = "pt2"

    def write(
        self, encoder: Encoder, head: ExportedHead | None, folder: Path, record: Mapping[str, Any]
    ) -> dict[str, Any]:
        # Through memory, because torch's own writer aborts the process when a write fails.
        archive = io.BytesIO()
        program = trace(encoder, network_of(encoder, head))
        torch.export.save(program, archive, extra_files={_RECORD: json.dumps(record)})
        (folder / "model.pt2").write_bytes(archive.getbuffer())
        return {}

    def usage(self, encoder: Encoder, head: ExportedHead | None, path: Path) -> Usage:
        run = f"{output_name(head)} = model(torch.from_numpy(images))"
        if head is None:
            return Usage("import torch", f"model = torch.export.load({str(path)!r}).module()", run)
        load = (
            f'extra = {{"{_RECORD}": ""}}\n'
            f"model = torch.export.load({str(path)!r}, extra_files=extra).module()\n"
            f'classes = json.loads(extra["{_RECORD}"])["classes"]'
        )
        return Usage("import json\nimport torch", load, run)

    def holds_record(self, path: Path) -> bool:
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{_RECORD}") for name in archive.namelist())


def trace(encoder: Encoder, network: nn.Module) -> ExportedProgram:
    # Two images, because a batch of one would be taken for a constant.
    images = torch.zeros(2, encoder.preprocessing.channels, *encoder.preprocessing.image_size)
    try:
        program = torch.export.export(network, (images,), dynamic_shapes=DYNAMIC_BATCH)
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
