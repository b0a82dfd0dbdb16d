"""Tunes kernels: plans, schedules, records and exports their trials."""
