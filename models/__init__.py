"""PyTorch and maths."""
