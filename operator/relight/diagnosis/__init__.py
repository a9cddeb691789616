"""Finds the rank that holds up a job, from PyTorch flight-recorder dumps."""

from relight.diagnosis.analysis import analyze
from relight.diagnosis.result import Collective, Diagnosis, Verdict

__all__ = ["Collective", "Diagnosis", "Verdict", "analyze"]
