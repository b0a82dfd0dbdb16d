"""This package runs the workers on a Ray cluster's nodes. The engine stays the only writer."""
