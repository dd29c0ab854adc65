"""Quicker stand-ins for transformers' layers."""
