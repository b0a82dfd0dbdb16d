"""Kernel families and the providers of their candidates."""
