"""Requests, responses, batches and errors: the plain data that the actors pass around."""
