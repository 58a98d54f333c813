"""Any timm model as a backbone: its last feature map is the patches."""

from typing import Any

import torch
import torch.distributed as dist
from timm.models import FeatureInfo
from torch import Tensor, nn

from mte.backbones.sizes import multiples_around, show_size, size_error
from mte.backbones.survey import evaluating, find_layers, parameters_behind, stand_in
from mte.core.backbone import Backbone, ExtraTokens, PatchMask, Size, Tokens
from mte.core.errors import UserError

_SIZE_ERRORS = (AssertionError, RuntimeError, ValueError)


class TimmBackbone(Backbone):
    """The global token is timm's own pooled feature, wherever that is as wide as the patches."""

    def __init__(
        self, model: Any, arguments: dict[str, Any], image_size: Size, timm_pools: bool = True
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.arguments = arguments  # with which `timm.create_model` builds `model`
        self.dim = model.num_features
        self.built_size = image_size
        self.uses_timm_head = (
            timm_pools and getattr(model, "head_hidden_size", self.dim) == self.dim
        )
        if self.uses_timm_head and getattr(model, "global_pool", None) == "token":
            self.pool = "cls"
        self._grids: dict[Size, Size] = {}
        self.grid(image_size)
        with evaluating(model), torch.enable_grad():
            blank = self._blank(image_size)
            self._blocks, self._layers = find_layers(model, lambda: self._encode(blank))
            # Only the graph is read, so no activation need be kept.
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: blank):
                used = parameters_behind(self._encode(blank).global_token)
        # Such as a head that widens the features. DDP waits for every trainable parameter.
        self._idle = [name for name, p in model.named_parameters() if p not in used]
        for name in self._idle:
            model.get_parameter(name).requires_grad_(False)

    def encode(
        self,
        images: Tensor,
        *,
        extra: ExtraTokens | None = None,
        mask: PatchMask | None = None,
        need_patches: bool = True,
    ) -> Tokens:
        if (extra is not None or mask is not None) and not self.takes_extra_tokens:
            raise ValueError("This backbone takes neither extra tokens nor a patch mask.")
        try:
            return self._reaching_idle_parameters(self._encode(images, extra, mask))
        except _SIZE_ERRORS:
            self.grid((images.shape[-2], images.shape[-1]))  # explains, if the size is the cause
            raise

    def forward_intermediates(self, images: Tensor, *arguments: Any, **options: Any) -> Any:
        """timm's own, with its arguments."""
        if not hasattr(self.model, "forward_intermediates"):
            raise UserError(
                f"timm gives no intermediate maps for {type(self.model).__name__}. "
                "Use encode(images).patches for the last one."
            )
        return self.model.forward_intermediates(images, *arguments, **options)

    @property
    def feature_info(self) -> FeatureInfo:
        """The channels and the stride of each level of `forward_intermediates`."""
        levels = [dict(level) for level in getattr(self.model, "feature_info", ())]
        return FeatureInfo(levels, tuple(range(len(levels))))

    def grid(self, image_size: Size) -> Size:
        image_size = image_size[0], image_size[1]
        problem = self._try(image_size)
        if problem is None:
            return self._grids[image_size]
        usual = tuple(self._card().get("input_size", (0, *self.built_size))[1:])
        patch = getattr(getattr(self.model, "patch_embed", None), "patch_size", 32)
        near = multiples_around(image_size, (patch, patch) if isinstance(patch, int) else patch)
        working = [size for size in (*near, self.built_size) if self._try(size) is None]
        if not working and self._try(usual) is not None:
            raise UserError(
                f"{type(self.model).__name__} is no backbone at size {show_size(image_size)}: "
                f"{problem}. Try its usual size, {show_size(usual)}, check backbone.args, or "
                "choose another model."
            )
        raise size_error(image_size, f"timm fails ({problem})", working or [usual])

    def repeated_blocks(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self._blocks]

    def layer_of(self, parameter_name: str) -> int:
        return self._layers[parameter_name.removeprefix("model.")]

    def patch_embedding(self) -> nn.Module | None:
        first = self._card().get("first_conv") or ()  # one name or several
        names = "patch_embed", "stem", *([first] if isinstance(first, str) else first)
        modules = dict(self.model.named_modules())
        return next((modules[name] for name in names if name in modules), None)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        try:
            self.model.set_grad_checkpointing(enable)
        except (AssertionError, AttributeError):
            super().set_grad_checkpointing(enable)

    def _encode(
        self, images: Tensor, extra: ExtraTokens | None = None, mask: PatchMask | None = None
    ) -> Tokens:
        return self._read_features(self.model.forward_features(images), images)

    def _reaching_idle_parameters(self, tokens: Tokens) -> Tokens:
        """A user's classifier cannot be frozen for them, so under DDP it gets zero gradients."""
        if not (self._idle and dist.is_available() and dist.is_initialized()):
            return tokens
        global_token = tokens.global_token
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name in self._idle:
                global_token = global_token + parameter.flatten()[:0].sum()
        return Tokens(global_token, tokens.patches, tokens.grid, tokens.extra)

    def _read_features(self, features: Any, images: Tensor) -> Tokens:
        maps = self._as_maps(features, images)
        patches = maps.flatten(1, 2)
        if self.uses_timm_head:
            global_token = self.model.forward_head(features, pre_logits=True)
        else:
            global_token = patches.mean(1)
        if global_token.shape[1:] != (self.dim,) or patches.shape[2] != self.dim:
            raise ValueError(f"the pooled feature or the map is not {self.dim} wide")
        return Tokens(global_token, patches, (maps.shape[1], maps.shape[2]))

    def _as_maps(self, features: Any, images: Tensor) -> Tensor:
        """(batch, rows, columns, dim), from any of timm's layouts."""
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            raise ValueError("its features are not one map")
        if features.ndim == 4:
            last = getattr(self.model, "output_fmt", None) == "NHWC"
            return features if last else features.permute(0, 2, 3, 1)
        # Tokens: the largest grid of the image's proportions; what is left over is the prefix.
        prefix = getattr(self.model, "num_prefix_tokens", None)
        count, (height, width) = features.shape[1] - (prefix or 0), images.shape[2:]
        if prefix is None and count <= 2:
            raise ValueError("it gives class tokens only")
        for stride in range(1, max(height, width) + 1):
            rows, columns = height // stride, width // stride
            if 0 <= count - rows * columns <= (prefix is None) and rows and columns:
                return features[:, -rows * columns :].unflatten(1, (rows, columns))
        raise ValueError("its tokens do not form a grid")

    def _try(self, image_size: Size) -> str | None:
        """Run this size once and note its grid. Returns what went wrong, if anything."""
        if image_size not in self._grids:
            try:
                # Some models fill caches in eval mode, which further training would leave stale.
                with torch.no_grad():
                    tokens = stand_in(self).eval()._encode(self._blank(image_size))
                self._grids[image_size] = tokens.grid
            except torch.OutOfMemoryError:
                raise
            except _SIZE_ERRORS as error:
                return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return None

    def _card(self) -> dict[str, Any]:
        return getattr(self.model, "pretrained_cfg", {})  # only `create_model` gives it one

    def _blank(self, image_size: Size) -> Tensor:
        return next(self.model.parameters()).new_zeros(1, self.arguments["in_chans"], *image_size)
