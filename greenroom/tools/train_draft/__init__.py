"""`greenroom train-draft`. `corpus` has the model answer `prompts` and records its hidden states,
and `distil` fits draft heads to them. Nothing but the command imports this folder.
"""
