"""Turns what `datasets` and Arrow raise on damaged data into a message that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

import datasets

from mte.core.errors import UserError


@contextmanager
def reading(spec: str, remedy: str = "Check that it is whole.") -> Iterator[None]:
    # `datasets` would otherwise report even a local read to the Hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # these libraries share no base class of errors
        cause = error.__cause__ or error
        if isinstance(cause, UserError):
            raise cause from None
        raise UserError(f"Cannot read {spec}: {cause}\n{remedy}") from None
