"""Trained draft heads: their networks, files, proposers and training."""
