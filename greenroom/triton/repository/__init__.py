"""Triton's model repository: its folders, versions and backends."""
