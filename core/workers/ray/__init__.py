"""Runs the workers and compilers on a Ray cluster's nodes. The engine stays the only writer."""
