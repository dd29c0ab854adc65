"""Disaggregated serving: one engine reads a prompt, and another goes on from there."""
