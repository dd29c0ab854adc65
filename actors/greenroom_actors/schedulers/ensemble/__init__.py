"""Ensembles: one request, passed through several models that each batch for themselves.

The `scheduler` makes a `run` for each request. Its `plan` says which steps are needed and what each
waits for, and `steps` finds the model that each calls. `fit` checks that the ensemble's tensors
suit those models.
"""
