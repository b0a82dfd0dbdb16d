"""This package reads the shape lists, logs, model configs and landscapes that users give."""
