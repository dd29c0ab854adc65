"""`greenroom tune`: replays traffic through the real scheduler, on virtual time.

`recording` takes one model's traffic and batches from a trace, and `timing` fits how long any batch
takes. `simulator` sends that traffic to an engine whose `simulated_model` only takes that time.
`search` repeats this with other settings, and `report` and `plot` show the best.
"""
