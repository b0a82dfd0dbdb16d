"""Outputs whose parts differ in size: a fault in a small part is found, and rounding is not one."""

from types import SimpleNamespace

import pytest
import torch

from rocmtune.core.measure import accuracy
from rocmtune.core.measure.accuracy import Reference
from rocmtune.core.measure.contracts import WrongResultError


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(function, inputs, out):
    workload = SimpleNamespace(
        reference=lambda tensors: function(*(tensor.float() for tensor in tensors)),
        output_dtype=out.dtype,
        is_exact=False,
        least_eps=0.0,
    )
    return Reference.of(workload, inputs).check(out, accuracy.tolerance_for(workload, 3))


def with_small_rows(size, dtype=torch.bfloat16):
    x, weight = normal(128, 96), normal(96, 80, seed=1)
    x[:20] *= size
    return [x.to(dtype), weight.to(dtype)]


@pytest.mark.parametrize("damage", [0.0, 0.8])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *((torch.bfloat16, size) for size in (1, 0.05, 0.004, 1e-5)),
        (torch.float16, 1e-4),
        (torch.float32, 1e-5),
    ],
)
def test_a_small_row_is_held_to_its_own_size(dtype, size, damage):
    inputs = with_small_rows(size, dtype)
    out = torch.matmul(*inputs)
    assert check(torch.matmul, inputs, out) <= max(torch.finfo(dtype).eps, 1e-5)
    out[7] *= damage
    with pytest.raises(WrongResultError, match=r"first at \[7, "):
        check(torch.matmul, inputs, out)


@pytest.mark.parametrize(
    "arrange",
    [lambda t: t.t().contiguous(), torch.flatten, lambda t: t.view(4, 32, 80), lambda t: t[:, :1]],
    ids=["columns", "a vector", "a batch", "rows of one element"],
)
def test_the_small_part_may_lie_in_any_direction(arrange):
    inputs = with_small_rows(0.001)
    out = torch.matmul(*inputs)
    check(lambda x, w: arrange(x @ w), inputs, arrange(out))
    out[:20] = 0
    with pytest.raises(WrongResultError):
        check(lambda x, w: arrange(x @ w), inputs, arrange(out))


def test_one_huge_row_hides_no_fault_in_the_ordinary_ones():
    inputs = with_small_rows(1)
    inputs[0][0] *= 1e4
    out = torch.matmul(*inputs)
    check(torch.matmul, inputs, out)
    out[5, 5] += 4
    with pytest.raises(WrongResultError, match="1 of 10240"):
        check(torch.matmul, inputs, out)


@pytest.mark.parametrize("columns", [1, 3, 80])
def test_rows_that_cancel_may_carry_the_rounding_of_their_terms(columns):
    x, weight = normal(512, 64).bfloat16(), normal(64, columns, seed=1).bfloat16()
    x[:100, 32:], weight[32:] = -x[:100, :32].flip(1), weight[:32].flip(0)
    split_k = sum(x[:, k : k + 16].float() @ weight[k : k + 16].float() for k in (0, 16)).bfloat16()
    split_k = split_k + x[:, 32:48] @ weight[32:48] + x[:, 48:] @ weight[48:]
    assert split_k[:100].abs().max() > 0.01
    check(torch.matmul, [x, weight], split_k)
    with pytest.raises(WrongResultError):
        Reference(x.float() @ weight.float()).check(split_k, 3 * 2.0**-7)


def test_rows_that_are_masked_must_be_zero():
    inputs = with_small_rows(0)
    out = torch.matmul(*inputs)
    check(torch.matmul, inputs, out)
    out[3, 3] = 0.01
    with pytest.raises(WrongResultError, match=r"first at \[3, 3\]"):
        check(torch.matmul, inputs, out)


def test_a_row_below_the_range_of_fp16_may_be_flushed():
    inputs = with_small_rows(1e-6, torch.float16)
    out = torch.matmul(*inputs)
    out[:20] = 0
    assert check(torch.matmul, inputs, out) < 3 * 2.0**-10


def test_causal_probabilities_pass_with_their_nearly_empty_columns():
    def causal(scores):
        return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(dim=-1)

    scores = (3 * normal(256, 256)).bfloat16()
    assert check(causal, [scores], causal(scores)) < 2.0**-7


def test_a_wrong_element_is_located_across_blocks(monkeypatch):
    monkeypatch.setattr(accuracy, "CHUNK_ELEMENTS", 200)
    for shape, position in (((1000,), [990]), ((70, 30), [66, 4])):
        right = normal(*shape)
        out = right.clone()
        out[tuple(position)] += 1
        with pytest.raises(WrongResultError) as raised:
            Reference(right).check(out, 0.01)
        assert f"1 of {right.numel()} elements are wrong, first at {position}" in str(raised.value)
