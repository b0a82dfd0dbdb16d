"""Attention, on the back ends that torch can select."""
