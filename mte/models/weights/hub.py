"""Fetches the few files of a Hugging Face repository that a backbone needs."""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from mte.core.errors import UserError
from mte.models.weights.files import WEIGHTS_NAMES, shard_names


def download_config(repository: str) -> Path:
    """The cached folder of `OWNER/NAME[@REVISION]`, with its config.json in it."""
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@(.+))?", repository)
    if parts is None:
        raise UserError(f"Write a Hub model as hf:OWNER/NAME[@REVISION], not as hf:{repository}.")
    try:
        return Path(hf_hub_download(parts[1], "config.json", revision=parts[2])).parent
    except Exception as error:  # the client lets its HTTP library's errors through
        raise download_error(f"hf:{repository}", error) from None


def download_weights(repository: str, folder: Path) -> None:
    """Add the weights and the image processor's settings to `folder`."""

    def fetch(name: str) -> bool:
        try:
            # The folder is named after its commit, so all files come from the same one.
            hf_hub_download(repository.partition("@")[0], name, revision=folder.name)
        except EntryNotFoundError:
            return False
        except Exception as error:
            raise download_error(f"hf:{repository}", error) from None
        return True

    fetch("preprocessor_config.json")
    weights = next((name for name in WEIGHTS_NAMES if fetch(name)), None)
    if weights is None or not all(fetch(shard) for shard in shard_names(folder / weights)):
        raise UserError(
            f"Could not get {WEIGHTS_NAMES[0]} or its like from hf:{repository}. Check the "
            "connection, or download its weights file and give the path."
        )


def download_error(model: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0]
    return UserError(
        f"Cannot download {model}: {reason}\n"
        "Check the name and the connection. A private or gated model needs `hf auth login`."
    )
