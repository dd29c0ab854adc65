"""Stateful sequences: each step meets its own state, in order, in the slot of its sequence.

The `scheduler` admits steps, and gives each instance a batcher and a row of `slots`. Its `table`
takes each sequence's `record` from the backlog to a slot and out, and `steps` passes state from one
step to the next. `ids` says which sequence an id means now, and the `reaper` finds the idle ones.
"""
