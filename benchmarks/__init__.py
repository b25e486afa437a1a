"""Throughput against PyTorch and plain JAX."""
