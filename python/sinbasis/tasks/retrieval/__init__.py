"""`predict` for a run trained on streaking traces: pulses instead of bare phases."""

from .prediction import retrieve_pulses

__all__ = ["retrieve_pulses"]
