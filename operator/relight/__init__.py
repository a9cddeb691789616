"""Self-healing PyTorch training."""

__version__ = "0.1.0"
