"""From sampled tokens to what the caller gets.

A `hypothesis` takes each token and decides whether the output has ended. Its `detokenizer` makes
the text. In a chat, `parser` then takes out the reasoning and the tool calls. `results` has what
the caller receives.
"""
