"""Ensembles: one request, passed through several models that each batch for themselves."""
