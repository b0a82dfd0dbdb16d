"""Reads and writes text files, CSV, JSON and Markdown, and formats values for people."""
