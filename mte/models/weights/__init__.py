"""Reads weights as other code saved them: strictly, and without running any of that code."""
