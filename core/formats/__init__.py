"""Readers of users' files and writers of exports."""
