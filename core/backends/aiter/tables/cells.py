"""The conversion of cells, as people and spreadsheets leave them, to what AITER matches."""

import contextlib
import math
import re

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.shape_list import BOOLEANS, BadRowError, whole_number
from rocmtune.core.kernels.gemm.shape import dtype_named

SIZES = ("cu_num", "B", "M", "N", "K", "token", "model_dim", "inter_dim", "expert", "topk")
_WORDED_SWITCHES = ("bias", "scaleAB", "bpreshuffle")
_NUMBERED_SWITCHES = ("use_g1u1", "doweight_stage1")
_INTEGERS = ("solidx", "kernelId", "splitK", "block_m", "ksplit", "run_1stage", "xbf16", "flat")
_DECIMALS = ("us", "us1", "us2", "tflops", "bw", "err_ratio", "errRatio", "err1", "err2")
_DTYPES = ("dtype", "outdtype", "q_dtype_a", "q_dtype_w")
_TORCH_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "int8": "int8"}
_ENUMS = {"act_type": "ActivationType", "q_type": "QuantType"}
_NAMES = ("gfx", "libtype", "kernelName", "kernelName1", "kernelName2", "_tag")
_WHOLE = re.compile(r"\+?(-?[0-9]{1,12})(?:[.,]0{1,2})?")
_SIZE_LIMIT = 10**12
_KNOWN = (
    *SIZES,
    *_WORDED_SWITCHES,
    *_NUMBERED_SWITCHES,
    *_INTEGERS,
    *_DECIMALS,
    *_DTYPES,
    *_ENUMS,
    *_NAMES,
)
_BY_LETTERS = {re.sub(r"[\W_]", "", name.lower()): name for name in _KNOWN} | {"soltimes": "us"}


def column_named(text: str) -> str:
    """Returns AITER's spelling of a column's name.

    The error's column keeps its own spelling, which differs between kinds of table.
    """
    name = text.strip()
    if name.lower() in ("err_ratio", "errratio"):
        return "err_ratio" if "_" in name else "errRatio"
    return _BY_LETTERS.get(re.sub(r"[\W_]", "", name.lower()), name)


def canonical(column: str, text: str, *, has_decimal_commas: bool = False) -> str:
    """Returns a cell as AITER must find it, and raises InputError if it has no such form."""
    text = text.strip()
    whole = _WHOLE.fullmatch(text)
    if column in SIZES:
        with contextlib.suppress(BadRowError):
            if 0 < (size := whole_number(column, text)) < _SIZE_LIMIT:
                return str(size)
        raise InputError(f"{column} is {_shown(text)}, and should be a positive whole number")
    if column in (*_WORDED_SWITCHES, *_NUMBERED_SWITCHES):
        if not text or text.lower() not in BOOLEANS:
            raise InputError(f"{column} is {_shown(text)}, which is neither True nor False")
        value = BOOLEANS[text.lower()]
        return str(value if column in _WORDED_SWITCHES else int(value))
    if column in _DECIMALS:
        text = text.replace(",", ".") if has_decimal_commas else text
        if text.lower() not in ("", "null", "nan", "none", "n/a") and number(text) is None:
            raise InputError(f"{column} is {_shown(text)}, which is not a number")
        return text
    if column in _INTEGERS and whole:
        return str(int(whole[1]))
    if re.match(r"[=+@]|-\D", text) or not text.isprintable():
        raise InputError(f"{column} is {_shown(text)}, which AITER has no use for")
    if column in _DTYPES:
        return _torch_dtype(column, text)
    if column in _ENUMS and "." not in text:
        return f"{_ENUMS[column]}.{text}"
    return text.lower() if column in ("gfx", "libtype") else text


def number(text: str) -> float | None:
    """Returns the number or percentage in a cell, or None if it holds neither."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return None if math.isnan(value) else value


def _torch_dtype(column: str, text: str) -> str:
    """Returns torch's name for a type. fp8 differs between architectures, so it is not guessed."""
    name = text.lower().removeprefix("torch.")
    name = _TORCH_NAMES.get(dtype_named(name) or "", name)
    if not re.fullmatch(r"(b?float|u?int)\d+(_\w+)?", name) or name in ("float8", "float4"):
        raise InputError(
            f"{column} is {_shown(text)}; write torch's name, such as torch.float8_e4m3fnuz"
        )
    return f"torch.{name}"


def _shown(text: str) -> str:
    return repr(text[:40]) if text else "missing"
