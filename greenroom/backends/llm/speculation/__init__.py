"""Speculative decoding on the model's thread.

Each class in `options` has a `proposer`: `external`, `lookahead`, `draft_model`, or one in
`greenroom.backends.llm.heads`. After each step, `speculator` asks them for the next drafts.
"""
