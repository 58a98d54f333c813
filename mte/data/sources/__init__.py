"""Turns a SOURCE into a sequence of images."""

from mte.data.sources.base import Source
from mte.data.sources.opening import open_source

__all__ = ["Source", "open_source"]
