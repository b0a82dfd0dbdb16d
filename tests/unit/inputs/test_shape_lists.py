import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.readers import names, read

from rocmtune.core.errors import InputError


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n1,4096,512\n16,128,2880",
        "k,m,n\n512,1,4096\n2880,16,128\n",
        " M , N , K \n 1 , 4096 , 512 \n\n\n16,128,2880\n,,\n",
        "\ufeffM,N,K\r\n1,4096,512\r\n16,128,2880\r\n",
        "M,N,K\r1,4096,512\r16,128,2880\r",
        "sep=;\nM;N;K\n1;4096,0;512\n16;128;2880\n",
        "M\tN\tK\n1\t4096\t512\n16\t128\t2880\n".encode("utf-16"),
        "Größen für Llama 3.1, 2026\n\nM;N;K;Notiz\n1;4096;512;é\n16;128;2880;\n",
        "The M N K of our model\nM,N,K\n1,4096,512\n1,4096,512\nM,N,K\n16,128,2880\n",
        "M,N,K\n1,4096,512\nK,N,M\n2880,128,16\n",
        ',M,N,K,note\n0,1.0,"4,096",512,"two\nlines"\n1,16,128,2880,"a, b"\n',
        '"M","N","K"\n"1","4096","512"\n"16","128","2880"\n',
        "# M N K\n1   4096  512\n16  128   2880\n",
        "| M | N | K |\n|---|---|---|\n| 1 | 4096 | 512 |\n| 16 | 128 | 2880 |\n",
        "1,4096,512\n16,128,2880\n",
        '1.0,"4,096",5.12E+02\n16,,128,2880\n',
        "1;4\u202f096;512\n16;128;2\u00a0880\n",
        "```\n1 4096 512\n16 x 128 x 2880\n```\n",
        "decode shapes\n1x4096x512\n(16, 128, 2880)  # router\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(content):
    assert names(content) == ["1x4096x512 bf16", "16x128x2880 bf16"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("M,N,K\n1,2,3\n\n1,abc,3\n", "line 4: N is 'abc'"),
        ("M,N,K\n0,2,3\n", "line 2: M is 0"),
        ("M,N,K\n-4,2,3\n", "line 2: M is '-4'"),
        ("M,N,K\n1,2.5,3\n", "line 2: N is '2.5'"),
        ("M,N,K\n1,2,nan\n", "line 2: K is 'nan'"),
        ("M,N,K\n1,2,99999999999\n", "line 2: K is 99999999999"),
        ("M;N;K\n1;4.096;3\n", "line 2: N is '4.096', which could be a fraction"),
        ("M,N,K\n1,4,096,512\n", "line 2: 4 values under a header of 3"),
        ("M,N,K\n1,2\n", "line 2: K is missing"),
        ("M,N,K\n1,2,3\n16\n", "line 3: N is missing"),
        ("M,N,K\n1,2,3\n4;5;6\n", "line 3: M is '4;5;6'"),
        ('M,N,K,note\n1,2,3,"open\n4,5,6,x\n', "line 2: a quote opens here"),
        ("M,N,K,bias\n1,2,3,maybe\n", "line 2: bias is 'maybe'"),
        ("M,N,K,dtype\n1,2,3,bf17\n", "line 2: dtype is 'bf17'"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: the column m appears twice"),
        ("M,N\n1,2\n", "line 1: the header has no K column"),
        ("1,2,3\n4,x,6\n", "line 2: N is 'x'"),
        ("1,x,3\n4,5,6\n", "line 1: N is 'x'"),
        ("n/a,2,3\n4,5,6\n", "line 1: M is 'n/a'"),
        (",2,3\n4,5,6\n", "line 1: expected three whole numbers"),
        ("M,N,K\n#REF!,2,3\n4,5,6\n", "line 2: M is '#REF!'"),
        ("M,N,K\n1,5.73E+04,3\n", "line 2: N is '5.73E+04', which may be rounded"),
        ("1,2,3,4\n", "line 1: expected three whole numbers"),
        ("M,N,K\n", "has a header but no shapes"),
        ("", "holds no M, N, K shapes"),
        ("M;N;K;Notiz\n1;2;3;Größe\n".encode("cp1252"), "line 2: not valid UTF-8"),
        ("hipblaslt-bench -m 8 -k 8\n", "line 1: n is missing"),
        ("hipblaslt-bench -m 8 -n 8 -k 8 -r f64_r\n", "line 1: a GEMM of f64 and f64 cannot"),
        ("transA,transB,m,n,k\nT,N,1,2\n", "line 2: 4 values under a header of 5"),
        (b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_a_bad_value_names_the_file_the_line_and_the_cause(content, message):
    with pytest.raises(InputError, match=r"^shapes\.csv") as raised:
        read(content)
    assert message in str(raised.value)


def test_a_title_between_rows_is_skipped_aloud():
    found = read("M,N,K\n1,2,3\nprefill shapes\n4,5,6\n")
    assert [target.source for target in found.targets] == [f"shapes.csv, line {n}" for n in (2, 4)]
    assert found.notes == ["shapes.csv, line 3: skipped as a title: 'prefill shapes'"]


def test_a_name_that_begins_with_a_hash_is_read_or_skipped_aloud():
    found = read('name,M,N,K\n#1 qkv,1,2,3\n"#o",2,2,3\n# old,3,2,3\n# a remark\nup,4,2,3\n')
    assert [target.spec["M"] for target in found.targets] == [1, 2, 4]
    assert found.notes == ["shapes.csv, line 4: skipped as a comment: '# old,3,2,3'"]
    assert "skipped as a total" in read("name,M,N,K\nup,1,2,3\nTotal,1,2,3\n").notes[0]
    with pytest.raises(InputError, match="line 2: M is 'n/a'"):
        read("name,M,N,K\n#1 qkv,n/a,2,3\nup,4,2,3\n")
    assert read("M,N,K\n#1,2,3\n4,5,6\n").notes == []


BENCH = "hipblaslt-bench -m 512 -n 16 -k 256 --transA T --transB N"
FP8 = "--a_type f8_fnuz_r --b_type f8_fnuz_r --d_type bf16_r"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (
            f"INFO up\n  42 {BENCH} --lda 256 --alpha -1 \\\n -r bf16_r\nINFO down",
            "16x512x256 bf16",
        ),
        (f"{BENCH} --bias_vector --batch_count=4", "4x16x512x256 fp16+bias"),
        (f"{BENCH} {FP8} --scaleA 2", "16x512x256 fp8"),
        (f"{BENCH} {FP8} --scaleA 1 --lda 512", "16x512x256 fp8 layout tn 512 256 512 and scaleAB"),
        ("./rocblas-bench -f gemm -m 512 -n 16 -k 256", "16x512x256 fp32 layout nn 512 256 512"),
        (
            "- {function: matmul, M: 512, N: 16, K: 256, transA: T, transB: N, bias_vector: false, "
            "a_type: bf16_r, b_type: bf16_r, d_type: f32_r, call_count: 7}",
            "16x512x256 bf16 fp32 output",
        ),
        (
            "Is supported 1, of 2, or 3\n[0]:transA,transB,m,n,k,a_type,b_type,d_type,us\n"
            "    T,N,512,16,256,f16_r,f16_r,f16_r,3.7\n    --Solution index: 7, of 8, or 9\n",
            "16x512x256 fp16",
        ),
        ("transA;transB;batch_count;m;n;k\nT;N;8;512;16;256\n", "8x16x512x256 bf16"),
        ('"[0]:transA","m","n","k","Trans B"\n"T","512","16","256","N"\n', "16x512x256 bf16"),
        (f"# from {BENCH}\nM,N,K\n16,512,256\n", "16x512x256 bf16"),
    ],
)
def test_blas_counts_by_columns_so_its_m_is_our_n(content, name):
    assert names(content) == [name]


def test_calls_of_a_log_that_cannot_be_tuned_are_left_out_aloud():
    found = read(f"{BENCH}\n{BENCH} --grouped_gemm\nrocblas-bench -f axpy -n 4\n")
    assert len(found.targets) == 1
    assert "left out 2 calls, such as line 2: a grouped GEMM" in found.notes[0]


def test_aiter_columns_tell_gemms_of_one_size_apart():
    content = (
        "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,us\n"
        "gfx942,304,1,2,3,False,torch.bfloat16,torch.bfloat16,False,False,4.1\n"
        "gfx950,256,1,2,3,False,torch.bfloat16,torch.bfloat16,False,False,-1\n"
        "gfx950,256,1,2,3,TRUE,torch.float16,torch.float16,False,False,0\n"
        "gfx950,256,1,2,3,False,torch.bfloat16,torch.float32,False,True,0\n"
    )
    assert names(content) == [
        "1x2x3 bf16",
        "1x2x3 fp16+bias",
        "1x2x3 bf16 bpreshuffle and fp32 output",
    ]
    assert names(content, dtype="fp16") == ["1x2x3 fp16", "1x2x3 fp16+bias"]


def test_a_quantised_or_batched_table_is_not_taken_for_plain_bf16():
    assert names("M,N,K,q_dtype_w\n1,2,3,torch.float8_e4m3fnuz\n") == ["1x2x3 fp8"]
    assert names("M,N,K\n1,2,3\n", name="a4w4_blockscale_untuned_gemm.csv") == ["1x2x3 fp4"]
    assert read("B,M,N,K\n16,1,2,3\n").targets[0].family == "batched_gemm"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.lists(st.sampled_from([*'MNK,;\t" \n\r1230.x-#\0é', "M,N,K\n", "1,2,3"])).map("".join))
def test_any_text_gives_valid_shapes_or_an_input_error(content):
    with contextlib.suppress(InputError):
        assert all(target.spec[axis] > 0 for target in read(content).targets for axis in "MNK")
