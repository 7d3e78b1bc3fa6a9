"""`generate --endpoint`, through the real client, against a server on loopback that misbehaves."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from tests.evaluation.support import read_rows
from tests.support import plain, tiny
from tests.support.processes import start, wait_until

FAULTS = ("429", "500", "hang up", "half a body", "no JSON", "aborted", "one answer", None)
ROWS = [{"prompt": f"{number} why", "id": number} for number in range(16)]
EXPECTED = [
    row | {"responses": [f" {row['id']}"] * 2, "finish_reasons": ["length" if row["id"] % 3 else "stop"] * 2}
    for row in ROWS
]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        # A client that is killed, or gives up, hangs up first.
        with suppress(ConnectionError):
            super().handle()

    def send(self, status, body, missing=0):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (("content-type", "application/json"), ("content-length", len(data) + missing)):
            self.send_header(name, value)
        self.send_header("retry-after-ms", 1)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        assert self.path == "/v1/models"
        self.send(
            200,
            {
                "object": "list",
                "data": [{"id": name, "max_model_len": self.server.length} for name in self.server.models],
            },
        )

    def do_POST(self):
        assert self.path == "/v1/completions"
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        number = int(next(word for word in request["prompt"].split() if word.isdigit()))
        with server.lock:
            server.requests.append(request)
            server.tries[number] += 1
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        if number in server.held:
            server.release.wait()
        with server.lock:
            server.open -= 1
        self.reply(request, number, server.fault(number, server.tries[number]))

    def reply(self, request, number, fault):
        reason = "abort" if fault == "aborted" else "length" if number % 3 else "stop"
        count = 1 if fault == "one answer" else request["n"]
        body = {"choices": [{"index": n, "text": f" {number}", "finish_reason": reason} for n in range(count)]}
        if fault and fault.isdigit():
            self.send(int(fault), {"error": {"message": "not now"}})
        elif fault != "hang up":
            body = b"<html>" if fault == "no JSON" else body | self.server.extra
            self.send(200, body, missing=9 * (fault == "half a body"))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "testing")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.models, server.extra = f"http://127.0.0.1:{server.server_port}", ["tuned"], {}
        server.length = None
        server.lock, server.release, server.held = threading.Lock(), threading.Event(), ()
        server.requests, server.tries, server.open, server.most_open = [], Counter(), 0, 0
        server.fault = lambda number, tries: FAULTS[number % len(FAULTS)] if tries == 1 else None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


def generate(run, server, rows=ROWS, **options):
    return neuron_po.generate(run, rows, n=2, endpoint=server.url, **options)


def test_no_row_is_lost_or_doubled_by_faults_or_a_kill(trained, server):
    server.held = range(9, 16)
    words = ["--prompts", tiny.write_rows(Path("rows.jsonl"), ROWS), "--output", "out.jsonl", "--concurrency", 3]
    running = start("generate", trained(), *words, "-n", 2, "--endpoint", server.url)
    wait_until(lambda: server.open == 3 and Path("out.jsonl").read_text().count("\n") == 9)
    running.processes[0].kill()
    running.wait(status=None)
    assert server.most_open == 3
    server.release.set()
    server.requests.clear()
    assert generate(trained(), server, output="out.jsonl")["resumed"] == 9
    assert read_rows("out.jsonl") == EXPECTED
    assert {request["prompt"] for request in server.requests} == {row["prompt"] for row in ROWS[9:]}


def test_the_request_holds_the_runs_template_and_stop_ids(zoo, job, server):
    generate(job(dataset__chat_template="model"), server, ROWS[7:8], temperature=0.5, max_new_tokens=9)
    (request,) = server.requests
    assert request["prompt"] == "<|im_start|>user\n7 why<|im_end|>\n<|im_start|>assistant\n"
    assert request["stop_token_ids"] == [plain.tokenizer_of(zoo.model()).eos_token_id]
    assert [request[key] for key in ("model", "temperature", "max_tokens", "min_p")] == ["tuned", 0.5, 9, 0]
    server.extra = {"usage": {"prompt_tokens": 999}}
    with pytest.raises(RunFailed, match="reads record 0 as 999 tokens"):
        generate(job(), server, ROWS[7:8])


def test_an_answer_is_capped_by_the_length_that_the_server_lists(zoo, job, server):
    server.length = 20
    generate(job(), server, ROWS[7:8])
    assert server.requests[0]["max_tokens"] == 20 - len(plain.tokenizer_of(zoo.model())("7 why").input_ids)


def test_a_server_that_stalls_is_given_up_on_aloud(job, server, capsys):
    server.held = [7]
    with pytest.raises(RunFailed, match="timed out"):
        generate(job(), server, ROWS[7:8], timeout=0.2, retries=1)
    assert "Trying again (1)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "words"), [("500", "failed on"), ("400", "refused"), ("aborted", "no whole answer to")]
)
def test_a_row_that_keeps_failing_stops_the_command_and_keeps_the_rows_before(job, server, fault, words):
    server.fault = lambda number, _: fault if number == 5 else None
    with pytest.raises(RunFailed, match=f"{words} record 5"):
        generate(job(), server, output="out.jsonl", retries=2)
    assert read_rows("out.jsonl") == EXPECTED[:5] and server.tries[5] == (1 if fault == "400" else 3)


def test_a_refused_row_can_be_left_without_answers_and_the_file_still_ranks_and_trains(job, trained, server):
    server.fault = lambda number, _: "400" if number == 1 else None
    rows = generate(job(dataset__on_error="skip"), server, ROWS[:3])
    assert [len(row["responses"]) for row in rows] == [2, 0, 2]
    rows[0]["responses"][0] = " yes"
    assert neuron_po.plan(job(), neuron_po.rank(trained("reward"), rows))["examples"] == 1


def test_of_several_models_one_must_be_named(job, server):
    server.models = ["base", "tuned"]
    with pytest.raises(Refused, match="serves base, tuned"):
        generate(job(), server)
    assert generate(job(), server, ROWS[:1], endpoint_model="tuned") == EXPECTED[:1]


@pytest.mark.parametrize("template", ["none", "model"])
def test_the_server_reads_one_bos_in_plain_text_and_in_turns(zoo, job, server, template):
    model = zoo.model(tokenizer="pieces")
    generate(job(model=model, dataset__chat_template=template), server, ROWS[7:8])
    (request,), tokenizer = server.requests, plain.tokenizer_of(model)
    ids = tokenizer(request["prompt"], add_special_tokens=request["add_special_tokens"]).input_ids
    assert ids[0] == tokenizer.bos_token_id != ids[1]
