"""Finds and reads recipes, and brings stored settings up to date."""
