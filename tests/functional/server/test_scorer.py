"""Scoring a running server, with a file of questions and with a command."""

import json
import re
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.gates import sums
from support.paths import EXAMPLES

from rocmtune.core.serving.accuracy.jobs import ScoreJob
from rocmtune.core.serving.accuracy.scorer import Scorer
from rocmtune.core.session.accuracy import Gate


class Adder(BaseHTTPRequestHandler):
    """Gets every fourth sum wrong, and refuses those in the server's `refused`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        first, second = map(int, re.findall(r"\d+", body["messages"][0]["content"]))
        content = f"Adding {first} and {second}.\nAnswer: {first + second + (first % 4 == 0)}"
        self.send_response(500 if first in self.server.refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Adder) as server:
        server.bodies, server.refused = [], ()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def score(server, gate, **fields):
    url = f"http://127.0.0.1:{server.server_port}"
    return Scorer(ScoreJob(gate=gate, url=url, model="m", streams=3, **fields)).run()


def test_questions_go_to_the_chat_route_greedily_and_a_refused_one_is_left_out(server):
    server.refused = [0]
    found = score(server, Gate(questions=sums(20)), request={"seed": 1})
    assert found.is_chat and found.outcomes == {str(n): n % 4 > 0 for n in range(1, 20)}
    assert {(each["temperature"], each["seed"]) for each in server.bodies} == {(0, 1)}


def test_a_server_that_refuses_many_questions_has_no_score(server):
    server.refused = range(5, 10)
    assert "failed, the first with HTTP 500" in score(server, Gate(questions=sums(20)))


@pytest.mark.parametrize(
    ("program", "timeout_s", "message"),
    [
        ("exit('no such task')", 60, "exited with status 1: no such task"),
        ("print('500/500')", 60, "sent the server no request"),
        ("import time; time.sleep(600)", 0.2, "ran past its timeout"),
    ],
)
def test_a_command_that_does_not_score_the_server_is_explained(server, program, timeout_s, message):
    command = (sys.executable, "-I", "-c", program, "{url}")
    assert message in score(server, Gate(command=command, timeout_s=timeout_s), command=command)


def test_the_example_takes_one_filter_of_each_task_from_lm_evals_samples():
    scores_in = runpy.run_path(EXAMPLES / "lm_eval_gate.py")["scores_in"]
    samples = [
        {"doc_hash": name, "filter": way, "metrics": ["exact_match"], "exact_match": value}
        for way, values in {"strict": [0, 1], "flexible": [1, 1]}.items()
        for name, value in zip("ab", values, strict=True)
    ]
    lines = "\n".join(map(json.dumps, samples))
    Path("samples_gsm8k_cot_2026-12-29T15-01-31.5.jsonl").write_text(lines)
    assert scores_in(Path(), None, None) == {"gsm8k_cot/a": 0, "gsm8k_cot/b": 1}
    assert scores_in(Path(), "exact_match", "flexible") == {"gsm8k_cot/a": 1, "gsm8k_cot/b": 1}
    with pytest.raises(SystemExit, match="give --metric one that does, of exact_match"):
        scores_in(Path(), "bleu", None)
