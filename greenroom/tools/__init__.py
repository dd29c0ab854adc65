"""Programs behind the command line. Nothing else imports them.

`demo`, `tune` and `train_draft` are independent. Each drives an engine or a model of its own.
"""
