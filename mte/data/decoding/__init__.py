"""The one reader of images. The format is told from the content, never from the name."""

from mte.data.decoding.reader import decode

__all__ = ["decode"]
