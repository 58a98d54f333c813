"""Writes a backbone for code that does not have this package."""
