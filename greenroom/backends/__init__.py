"""Adapters for model runtimes. Each imports its runtime only when it is used."""
