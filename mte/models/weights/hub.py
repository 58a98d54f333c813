"""Fetches the few files of a Hugging Face repository that a backbone needs."""

import re
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from mte.core.errors import UserError
from mte.models.files import WEIGHTS_NAMES, shard_names

_PROCESSOR = "preprocessor_config.json"


def download_config(repository: str) -> Path:
    """The cached folder of `OWNER/NAME[@REVISION]`, with its config.json in it."""
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@(.+))?", repository)
    if parts is None:
        raise UserError(f"Write a Hub model as hf:OWNER/NAME[@REVISION], not as hf:{repository}.")
    try:
        return Path(hf_hub_download(parts[1], "config.json", revision=parts[2])).parent
    except Exception as error:  # the client lets its HTTP library's errors through
        raise download_error(f"hf:{repository}", error) from None


def download_weights(repository: str, folder: Path, with_processor: bool) -> None:
    """Add the weights, and perhaps the image processor's settings, to `folder`."""
    # The folder is named after its commit, so all files come from the same one.
    owner_and_name, commit = repository.partition("@")[0], folder.name

    def fetch(name: str) -> bool:
        try:
            hf_hub_download(owner_and_name, name, revision=commit)
        except LocalEntryNotFoundError:  # offline, so only the cache can say that there is none
            known = try_to_load_from_cache(owner_and_name, name, revision=commit)
            if name == _PROCESSOR and known is not _CACHED_NO_EXIST:
                raise UserError(
                    f"Cannot reach the Hub for the {name} of hf:{repository}, which says how "
                    "images are normalised, and it is not in the cache. Load the model once with "
                    "a connection and without HF_HUB_OFFLINE."
                ) from None
            return False
        except EntryNotFoundError:
            return False
        except Exception as error:
            raise download_error(f"hf:{repository}", error) from None
        return True

    if with_processor:
        fetch(_PROCESSOR)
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
