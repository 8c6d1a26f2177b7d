"""Decides what each step computes. No tensors: plans go out, and tokens come back."""

from samewise.scheduler.loop import Scheduler

__all__ = ["Scheduler"]
