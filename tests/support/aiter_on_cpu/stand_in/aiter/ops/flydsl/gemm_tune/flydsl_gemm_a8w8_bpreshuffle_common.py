from types import SimpleNamespace


def _pipeline(name, dtype, first):
    kernels = {
        first + place: SimpleNamespace(name=f"flydsl_{name}_{tile_n}", tile_n=tile_n)
        for place, tile_n in enumerate((64, 96))
    }
    return SimpleNamespace(
        kernels_list=kernels,
        q_dtypes_w=(dtype,),
        fits=lambda kernel, m, n, k: n % kernel.tile_n == 0,
    )


PIPELINES = _pipeline("bpreshuffle", "fp8", 0), _pipeline("of_integers", "int8", 100)
