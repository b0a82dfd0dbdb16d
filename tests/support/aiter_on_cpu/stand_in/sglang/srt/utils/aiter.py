import os


def use_aiter():
    return os.environ.get("SGLANG_USE_AITER") == "1"
