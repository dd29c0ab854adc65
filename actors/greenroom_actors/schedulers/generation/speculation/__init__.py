"""Speculative decoding without tensors.

A proposer gives a `tree` of drafts, which a request keeps in its `drafting` state. `verification`
accepts those that match what the model samples. Between steps, `planner` asks `policy` how deep to
draft and which nodes to check, from the measured `acceptance` rates and step `costs`.
"""
