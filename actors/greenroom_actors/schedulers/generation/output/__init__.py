"""From sampled tokens to what the caller gets.

A `hypothesis` takes each token and decides whether the output has ended. Its `detokenizer` makes
the text. `results` has what the caller receives, and the `OutputParser` that may rewrite it.
"""
