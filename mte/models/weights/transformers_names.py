"""The names of ViT and DINOv2 tensors in transformers, and the same tensors' names in timm."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

_OUTSIDE_BLOCKS = {
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
}
_ATTENTION = {
    "attn.q": "attention.attention.query",
    "attn.k": "attention.attention.key",
    "attn.v": "attention.attention.value",
    "attn.proj": "attention.output.dense",
}
_VIT_BLOCK = _ATTENTION | {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
_DINOV2_BLOCK = _ATTENTION | {
    "ls1.gamma": "layer_scale1.lambda1",
    "ls2.gamma": "layer_scale2.lambda1",
}
# transformers 5 keeps the names above in its files, but has these in a model's `state_dict()`.
_IN_MEMORY = {f"attn.{part}": f"attention.{part}_proj" for part in "qkv"} | {
    "attn.proj": "attention.o_proj"
}


def to_timm_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renamed, with q, k and v joined. A name that is not known stays, to be reported as unused."""
    outside = {theirs: ours for ours, theirs in _OUTSIDE_BLOCKS.items()}
    tables = (_VIT_BLOCK, _DINOV2_BLOCK, _IN_MEMORY)
    inside = {theirs: ours for table in tables for ours, theirs in table.items()}
    renamed = {}
    for name, tensor in tensors.items():
        if block := re.fullmatch(r"(?:encoder\.layer|layers)\.(\d+)\.(.+)", name):
            renamed[f"blocks.{block[1]}.{_rename(block[2], inside)}"] = tensor
        else:
            renamed[_rename(name, outside)] = tensor
    for name in [name for name in renamed if ".attn.q." in name]:
        parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in renamed for part in parts):
            renamed[name.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(p) for p in parts])
    return renamed


def to_transformers_names(tensors: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    inside = _VIT_BLOCK if model_type == "vit" else _DINOV2_BLOCK
    renamed = {}
    for name, tensor in tensors.items():
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        if block is None:
            renamed[_rename(name, _OUTSIDE_BLOCKS)] = tensor
            continue
        pieces = {block[2]: tensor}
        if ".qkv." in name:
            names = (block[2].replace(".qkv.", f".{part}.") for part in "qkv")
            pieces = dict(zip(names, tensor.chunk(3), strict=True))
        renamed |= {f"encoder.layer.{block[1]}.{_rename(k, inside)}": v for k, v in pieces.items()}
    return renamed


def _rename(name: str, table: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{table[module]}.{leaf}" if module in table else table.get(name, name)
