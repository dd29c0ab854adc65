"""Disaggregated serving: one engine reads a prompt, and another goes on from there.

`processor` sets up both halves of the request, `payload` finds the prompt's keys and values in the
cache, and `format` turns them into bytes and back.
"""
