"""Quicker stand-ins for transformers' layers.

`linear` has the interface of a linear layer, and `panels` the kind that the C kernels multiply.
`low_rank` adds each token's LoRA adapter to their outputs.
`llama` fuses a whole decoder layer. `replace` picks among them, and swaps them into a model.
"""
