"""The endpoint: where a model's requests are admitted, tracked and ended.

The `actor` owns a table of live `requests` and a `recorder`, and knows the model's schedulers. The
recorder keeps the totals in `counters` and the recent past in `history`. All of them outlive a
reload, and a crash of any other actor.
"""
