"""Profiler traces, and the queue of kernels ranked by recoverable time."""
