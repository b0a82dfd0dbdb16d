"""Stand-ins, builders and inputs that the tests share."""
