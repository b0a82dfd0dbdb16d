"""The console: it draws a session's state and sends commands."""
