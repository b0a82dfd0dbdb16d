"""The process that runs a session, and the functions that launch and steer it from outside."""
