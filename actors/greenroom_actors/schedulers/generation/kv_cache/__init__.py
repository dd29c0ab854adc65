"""The paged KV cache's bookkeeping. Its memory is in the backend.

`blocks` counts who holds each block of a pool, and finds cached prefixes by their keys. `manager`
keeps each running request's block tables, one for each pool.
"""
