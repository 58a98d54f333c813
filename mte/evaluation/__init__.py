"""Judges a backbone: features, k-NN, linear and segmentation probes, and their scores."""
