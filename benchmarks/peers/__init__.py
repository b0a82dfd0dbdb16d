"""Tuning time and result on a real GPU, against other tuners. Run from the repository's root."""
