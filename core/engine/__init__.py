"""The session's process, and the calls that start and steer it."""
