"""Timing a network: whole runs with profiling off, and each step with it on."""

from nnplug.profiling.recording import profile
from nnplug.profiling.results import BackendTime, CopyTime, Profile, WorkloadTime
from nnplug.profiling.timing import Timing, time_runs

__all__ = ["BackendTime", "CopyTime", "Profile", "Timing", "WorkloadTime", "profile", "time_runs"]
