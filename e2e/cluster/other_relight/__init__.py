"""Stands for another Relight release in a user's image. A job only works if the injected copy wins over it."""

__version__ = "0.0.1"
