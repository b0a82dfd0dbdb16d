"""Identifies devices, holds their specifications, and reads their sensors."""
