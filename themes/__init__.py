"""Themes and stylesheets of the console."""
