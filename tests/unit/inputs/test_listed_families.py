"""The output of `rocmtune shapes`, read back as a list."""

import pytest
from support.readers import read, targets_of

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import registry
from rocmtune.core.tuning.kernels.csv_exports import shapes_csv

NAMES = (
    "gemm:M=4,N=32,K=64,dtype=fp8,scales=block",
    "batched_gemm:B=2,M=4,N=32,K=64",
    "attention:B=2,H=4,HKV=2,M=1,64,N=64,K=32,causal=true,dtype=fp16",
    "moe:M=4,N=32,K=2880,E=4,topk=2,dtype=fp4,activations=fp8",
    "rms_norm:M=4,N=64",
    "server_norm:M=4,N=64",
    "softmax:M=4,N=64",
    "all_reduce:ranks=2,bytes=1024",
)


def test_every_family_comes_back_as_it_was_written():
    targets = targets_of(*NAMES)
    assert {each.family for each in targets} >= {
        each.name
        for each in registry.families().nameable()
        if each.name not in registry.COLLECTIVES
    }
    traced = {"attention": {"decodes": 3, "backend": "triton"}, "moe": {"active": 3}}
    targets += [
        registry.family(each.family).target(each.spec | traced[each.family], "a trace")
        for each in targets
        if each.family in traced
    ]
    again = read(shapes_csv(targets)).targets
    assert [(each.family, each.spec) for each in again] == [(e.family, e.spec) for e in targets]


def test_a_column_of_that_name_may_hold_something_else():
    [target] = read("family,M,N,K\nllama,1,2,3\n").targets
    assert (target.family, target.spec["K"]) == ("gemm", 3)


def test_a_mistyped_family_is_not_taken_for_a_gemm():
    with pytest.raises(InputError, match="line 2: family is 'mo'"):
        read("family,M,N,K,E,topk\nmo,1,2,3,8,2\n")


def test_a_size_that_the_family_needs_is_named():
    with pytest.raises(InputError, match="line 2: E is missing"):
        read("family,M,N,K\nmoe,1,2,3\n")
