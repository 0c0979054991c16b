"""The flight recorder: the minutes around each incident, and each card's lifetime record."""

from hostengine.modules.recorder.module import Peers, Recorder
from hostengine.modules.recorder.recording import Line, StoredRecording

__all__ = ["Line", "Peers", "Recorder", "StoredRecording"]
