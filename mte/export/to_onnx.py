"""An ONNX graph with a dynamic batch."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mte.export.formats import ExportedHead, GraphFormat, Usage, network_of, output_name
from mte.export.to_pt2 import DYNAMIC_BATCH, trace, untraceable
from mte.models.encoder import EXPORT_KEY, Encoder

_OPSET = 18
_MOST_BYTES = 2 * 10**9  # a protobuf message holds 2 GiB, and the graph needs some of it


class Onnx(GraphFormat):
    name = "onnx"
    requires = ("onnx", "onnxruntime", "onnxscript")
    flags_unfamiliar = True

    def obstacle(self, encoder: Encoder, head: ExportedHead | None = None) -> str | None:
        size = sum(tensor.nbytes for tensor in _network(encoder, head).state_dict().values())
        return "more than 2 GB of weights" if size > _MOST_BYTES else None

    def write(
        self, encoder: Encoder, head: ExportedHead | None, folder: Path, record: Mapping[str, Any]
    ) -> dict[str, Any]:
        # onnxruntime, which checks the result, otherwise reports its use over the network.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            # With a logit bias, the exporter's passes disagree on the fused kernel's strides.
            with sdpa_kernel(SDPBackend.MATH):
                program = torch.onnx.export(
                    trace(encoder, _network(encoder, head)),
                    input_names=["images"],
                    output_names=[
                        output_name(head),
                        *["unfamiliar"] * bool(head and head.flagging),
                    ],
                    dynamic_shapes=DYNAMIC_BATCH,
                    opset_version=_OPSET,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise untraceable(encoder, "The ONNX exporter", error) from None
        assert program is not None
        for node in program.model.graph:
            node.metadata_props.clear()  # source lines, with the paths of this installation
        program.model.metadata_props[EXPORT_KEY] = json.dumps(record)
        # `program.save` would move more than 1.5 GiB of weights to a second file, unasked.
        (folder / "model.onnx").write_bytes(program.model_proto.SerializeToString())
        return {}

    def usage(self, encoder: Encoder, head: ExportedHead | None, path: Path) -> Usage:
        load = f"model = onnxruntime.InferenceSession({str(path)!r})"
        run = f'({output_name(head)},) = model.run(None, {{"images": images}})'
        if head is None:
            return Usage("import onnxruntime", load, run)
        record = f'model.get_modelmeta().custom_metadata_map["{EXPORT_KEY}"]'
        load += f'\nclasses = json.loads({record})["classes"]'
        usage = Usage("import json\nimport onnxruntime", load, run)
        if head.flagging is None:
            return usage
        run = 'logits, unfamiliar = model.run(["logits", "unfamiliar"], {"images": images})'
        return replace(usage, run=run, distances=partial(_distances, path))

    def holds_record(self, path: Path) -> bool:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError:
            return False
        return any(entry.key == EXPORT_KEY for entry in model.metadata_props)


def _network(encoder: Encoder, head: ExportedHead | None) -> nn.Module:
    return (head and head.flagging) or network_of(encoder, head)


def _distances(path: Path, images: Any) -> Any:
    """What the file's last node compares with 1."""
    import onnx
    import onnxruntime

    model = onnx.load(path, format="protobuf")
    (name,) = (node.input[0] for node in model.graph.node if "unfamiliar" in node.output)
    model.graph.output.add().name = name
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run([name], {"images": images})[0]
