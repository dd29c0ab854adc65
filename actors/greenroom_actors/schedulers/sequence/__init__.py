"""Stateful sequences: each step meets its own state, in order, in the slot of its sequence."""
