"""This package is the console, which draws sessions and sends the operator's commands."""
