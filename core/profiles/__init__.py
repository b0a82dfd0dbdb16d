"""Reads profilers' traces, and ranks their kernels by the time that tuning could recover."""
