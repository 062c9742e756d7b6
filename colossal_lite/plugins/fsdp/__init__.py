"""Sharded data parallelism, on torch's FSDP2."""
