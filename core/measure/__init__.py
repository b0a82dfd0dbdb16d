"""This package checks a kernel's result, and times it."""
