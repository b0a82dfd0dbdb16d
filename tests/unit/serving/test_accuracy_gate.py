"""Reading an accuracy gate: its table, its questions, a server's replies and a command's score."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.gates import sums
from support.paths import INPUTS

from rocmtune.core.errors import InputError
from rocmtune.core.serving import run_file, template
from rocmtune.core.serving.accuracy import grading, score_command
from rocmtune.core.serving.accuracy.questions import chance_of, read_questions
from rocmtune.core.serving.run_config import describe

SERVER = "[server]\ncommand = 'vllm serve org/model'\n[accuracy]\n"
METALS = ["wood", "iron", "glass"]


def described(table, **flags):
    Path("run.toml").write_text(SERVER + table)
    return describe(Path("run.toml"), run_file.tables_of_flags(flags))


def read(text, name="questions.jsonl"):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return read_questions(Path(name))


@pytest.mark.parametrize(
    ("entry", "answers", "kind"),
    [
        (
            {"question": "q", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"},
            "1,200",
            "number",
        ),
        (
            {"problem": "q", "solution": r"So it is $\boxed{\frac{1}{2}}$."},
            r"\frac{1}{2}",
            "number",
        ),
        ({"question": "q", "answer": 0}, "0", "number"),
        ({"question": "q", "choices": METALS, "answer": 1}, "B", "choice"),
        ({"question": "q", "options": METALS, "answer": "iron"}, "B", "choice"),
        (
            {"question": "q", "choices": {"text": METALS, "label": [1, 2, 3]}, "answerKey": "2"},
            "B",
            "choice",
        ),
        ({"question": "q", "passage": "p", "answer": False}, "False", "boolean"),
        ({"question": "q", "answers": {"text": ["Paris"], "answer_start": [3]}}, "Paris", "text"),
        ({"input": [{"role": "user", "content": "q"}], "ideal": "Paris"}, "Paris", "text"),
        ({"examples": [{"input": "q\n(A) x\n(B) y", "target": "(B)"}]}, "B", "choice"),
    ],
)
def test_the_forms_of_published_data_sets_are_read(entry, answers, kind):
    [question] = read(entry)
    assert (question.answers, question.kind) == ((answers,), kind)


def test_a_table_reads_the_same_after_a_spreadsheet():
    expected = read_questions(INPUTS / "questions.csv")
    assert [each.answers for each in expected] == [("B",), ("B",), ("A",)]
    assert chance_of(expected) == pytest.approx(1 / 3)
    saved = (
        "\ufeffOur quiz\r\n\r\nQuestion;A;B;C;Answer\r\n"
        "Which is a metal, of these?;wood;iron;glass;b\r\nWhich is the largest?;7;12;9;B\r\n"
        ";;;;\r\nWhich is served in a café?;coffee;sand;rope;A"
    )
    assert read(saved, "quiz.csv") == expected


def test_a_repeated_question_counts_once_and_a_sample_is_always_the_same():
    path = Path(sums(300))
    path.write_text(path.read_text() * 2)
    assert len(read_questions(path)) == 300
    sample = read_questions(path, 50)
    assert sample == read_questions(path, 50) != read_questions(path)[:50] and len(sample) == 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it holds no question"),
        ('{"question": "a", "answer": 1}\n{"question": "b"}', "line 2: it has no answer"),
        ('{"answer": 1}\n{"answer": 2}', "line 1: it has no question"),
        ('{"question": "a", "choices": ["x", "y"], "answer": "E"}', "names none of its choices"),
        ("What is this?\nAnd this?", "line 1: this is neither JSON nor a table"),
        ("question,answer\nOf a, b and c?,a", "line 2: it has more cells than the header"),
    ],
)
def test_a_bad_file_of_questions_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("kind", "answer", "right", "wrong"),
    [
        ("number", "1,200", "12 times 100 is $1200.00.", "1200 less 1 is 1199"),
        ("number", "18", "**Answer:** 18 eggs, of 20", "It is 18 at first.\nAnswer: 180"),
        ("number", "-3", "The answer is \u22123", "The answer is 3"),
        ("number", "0.5", r"\boxed{\dfrac{1}{2}}", r"\boxed{\frac{1}{5}}"),
        ("number", "7", "<think>Is it 6?</think>7", "<think>It may be 7"),
        ("choice", "B", "A metal conducts, so the answer is (B).", "B is tempting.\nAnswer: C"),
        ("choice", "B", "It must be iron.", "It is wood, iron or glass."),
        ("boolean", "True", "Yes, it is.", "No, that is not true."),
        ("text", "The Hague", "Answer: hague.", "Answer: Haguenau"),
        ("text", "北京", "首都是北京。", "首都是南京。"),
    ],
)
def test_a_reply_is_graded_by_its_final_answer(kind, answer, right, wrong):
    assert grading.is_right(right, [answer], kind, METALS)
    assert not grading.is_right(wrong, [answer], kind, METALS)
    assert not grading.is_right("", [answer], kind, METALS)


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        ("loading 3/4\n412/500\n", {"value": 0.824, "count": 500}),
        ("Accuracy: 0.820\nInvalid: 0.001\nLatency: 31.5 s", {"value": 0.82, "runs": [0.82]}),
        ("accuracy = 82% ± 0.5%", {"value": 0.82, "stderr": 0.005}),
        ('{\n  "acc": 0.5,\n  "n": 40\n}', {"value": 0.5, "count": 40}),
        ('{"scores": [true, 0]}\ndone', {"value": 0.5, "outcomes": {"0": 1, "1": 0}}),
    ],
)
def test_a_commands_score_is_found_in_its_output(output, fields):
    found = score_command.score_in(output)
    assert {name: getattr(found, name) for name in fields} == fields


@pytest.mark.parametrize("output", ["", "done", "83", "nan", "5/0", "7/5", '{"scores": []}'])
def test_an_output_that_is_no_score_is_refused(output):
    with pytest.raises(score_command.UnreadableScoreError):
        score_command.score_in(output)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("max_loss = 0.01", "line 4: an accuracy gate needs either questions"),
        ("questions = 'sums.jsonl'\ncommand = 'sh {url}'", "line 5: an accuracy gate needs either"),
        ("questions = 'sums.jsonl'\nmax_loss = 2", "line 5: max_loss is 2"),
        ("questions = 'sums.jsonl'\nlimit = 50", "line 4: 50 questions cannot rule out"),
        ("questions = 'missing.jsonl'", "missing.jsonl"),
        ("question = 'sums.jsonl'", "did you mean questions?"),
        ("command = 'sh score.sh'", "line 4: the gate's command must take {url} or {port}"),
        ("command = 'sh score.sh {url} | tail -1'", "put its | into a script"),
        ("command = 'no-such-scorer {url}'", "'no-such-scorer' is not found"),
        ("command = 'sh {url}'\nlimit = 5", "line 5: limit does not apply"),
    ],
)
def test_a_bad_table_is_explained(table, message):
    sums()
    with pytest.raises(InputError, match=re.escape(message)):
        described(table)


def test_a_small_gate_is_told_how_many_questions_it_should_have():
    [note] = [n for n in described(f"questions = '{sums(300)}'").notes if "gate" in n]
    assert re.search(
        r"passes about [23]\d% of the time; 1\d\d\d questions would make that 80%", note
    )


def test_a_flag_replaces_the_files_gate_and_init_writes_it_back():
    command = f"{sys.executable} score.py {{url}}"
    table = f"questions = '{sums()}'\nlimit = 500"
    config = described(table, accuracy_command=command, max_loss="1%")
    assert (config.run.accuracy.questions, config.run.accuracy.max_loss) == (None, 0.01)
    Path("elsewhere").mkdir()
    Path("elsewhere/run.toml").write_text(template.text_of(config, Path("elsewhere")))
    assert describe(Path("elsewhere/run.toml"), {}).run.accuracy == config.run.accuracy


def test_a_secret_in_the_gate_is_not_stored():
    config = described("command = 'HF_TOKEN=hunter2hunter2 sh s.sh {url} --api-key swordfish99'")
    assert not re.search("hunter2|swordfish", config.run.model_dump_json())
