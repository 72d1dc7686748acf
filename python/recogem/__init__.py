"""Clients for recogem, the lazy decoder in PyTorch, and benchmarks."""
