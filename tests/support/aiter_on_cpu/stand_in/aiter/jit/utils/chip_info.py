import os


def get_gfx_runtime():
    return os.environ.get("STAND_IN_GFX", "gfx950")


def get_gfx():
    """The architecture to build for: the last that is listed."""
    return os.environ.get("GPU_ARCHS", get_gfx_runtime()).split(";")[-1]


def get_cu_num():
    return {"gfx942": 304, "gfx950": 256}[get_gfx_runtime()]
