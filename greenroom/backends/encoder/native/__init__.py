"""BERT and its kin in C, over packed tokens on a CPU.

`architecture` gives a checkpoint's weights, by the names in `families`, and says in NumPy what is
to be computed. `network` lays the `weights` out, and calls `encoder.c` once for each batch.
`products.h` has the matrix products, and `self_attention.h` the attention.
"""
