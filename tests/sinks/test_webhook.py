"""The webhook, against a server on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import evbus
from evbus.sinks import LogFile, Note, RunInfo, Webhook, _webhook
from tests.children import until

SECRET = "T0/B0/s3cretPath"
TICK = Note("tick", 0, "")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tries.append((self.path, self.headers["Content-Type"]))
        status = self.server.answers.pop(0) if self.server.answers else 204
        if status == "echo":  # not HTTP, so the client's error quotes it
            self.wfile.write(f"{self.path}\r\n".encode())
            return
        if status == 204:
            self.server.posts.append(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.tries, server.answers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def timer(monkeypatch):
    timer = SimpleNamespace(now=100.0, monotonic=lambda: timer.now)
    monkeypatch.setattr(_webhook, "time", timer)
    return timer


def opened(chat):
    sink = Webhook(chat.url)
    sink.open(RunInfo(None, {}))
    return sink


def alert(text):
    return Note("alert", 7, text, {"kind": "mine", "text": text})


def kinds(chat):
    return [event["kind"] for post in chat.posts for event in post["evbus"]["events"]]


def test_an_alert_is_posted_while_training_and_the_end_has_its_cause(chat, make_run, tmp_path):
    run = make_run(sinks=[Webhook(chat.url)])
    for _ in run.steps(range(3)):
        run.log({"loss": float("nan")})
    until(lambda: chat.posts)
    with pytest.raises(MemoryError), run:
        raise MemoryError("CUDA out of memory")
    assert kinds(chat) == ["nonfinite", "end"]
    assert set(chat.tries) == {(f"/{SECRET}", "application/json")}
    first, last = chat.posts
    for field in ("text", "content"):
        assert str(tmp_path) in first[field]
        assert "train/loss" in first[field]
        assert "failed: MemoryError: CUDA out of memory" in last[field]
    [end] = last["evbus"]["events"]
    assert (end["status"], end["step"]) == ("failed", 3)


@pytest.mark.parametrize(
    ("chosen", "posted"),
    [("end", ["end"]), (["b"], ["b"]), ({"a", "end"}, ["a", "end"]), (["stall"], [])],
)
def test_kinds_choose_what_is_posted(chat, make_run, chosen, posted):
    with make_run(sinks=[Webhook(chat.url, kinds=chosen)]) as run:
        for kind in "ab":
            run.publish(evbus.Alert(kind=kind, text="look", step=0))
    assert kinds(chat) == posted


def test_text_mentions_no_one_and_stays_text(chat):
    sink = opened(chat)
    sink.note(alert("<!channel> <@U1> @everyone & ```\n[end] **done** \udc80"))
    sink.note(TICK)
    [post] = chat.posts
    assert not set(post["text"]) & set("<>")
    assert "&lt;!channel&gt;" in post["text"]
    assert "@everyone" not in post["text"] + post["content"]
    assert (post["mrkdwn"], post["allowed_mentions"]) == (False, {"parse": []})
    assert post["content"].count("```") == 2
    assert post["text"].count("\n") == 1
    assert post["text"].endswith(r"**done** \udc80")


def test_a_storm_of_alerts_is_a_few_posts_that_fit(chat, timer):
    sink = opened(chat)
    for _ in range(60):
        for _ in range(5):
            sink.note(alert("@" * 5000))
        sink.note(TICK)
        timer.now += 0.5
    assert len(chat.posts) == 3
    sink.note(Note("end", 7, "x" * 5000, {"status": "finished", "error": None}))
    assert kinds(chat)[-1] == "end"
    assert kinds(chat).count("mine") + sum(post["evbus"]["left_out"] for post in chat.posts) == 300
    assert max(len(post["content"]) for post in chat.posts) <= 2000


@pytest.mark.parametrize("fault", [429, 503, "echo"])
def test_alerts_outlast_an_outage_and_go_once(chat, timer, fault):
    sink, chat.answers = opened(chat), [fault]
    sink.note(alert("look"))
    for _ in range(2):
        with pytest.raises(ConnectionError):
            sink.note(TICK)
    assert len(chat.tries) == 1
    for _ in range(2):
        timer.now += 10
        sink.note(TICK)
    assert kinds(chat) == ["mine"]


def test_the_end_is_tried_again(chat, make_run):
    chat.answers = [500]
    make_run(sinks=[Webhook(chat.url, ["end"])]).close()
    assert kinds(chat) == ["end"]


def test_what_could_not_be_posted_by_the_end_is_named(chat, make_run, capsys):
    chat.answers = [503] * 9
    with make_run(sinks=[Webhook(chat.url, ["mine", "end"])]) as run:
        run.publish(evbus.Alert(kind="mine", text="look", step=0))
    assert "never have reached the webhook: mine, end" in capsys.readouterr().err


def test_a_receiver_that_does_not_answer_is_not_called_unreachable(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_webhook, "_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sink = opened(SimpleNamespace(url=f"http://127.0.0.1:{silent.getsockname()[1]}/"))
        sink.note(alert("look"))
        with pytest.raises(ConnectionError, match="gave no answer"):
            sink.note(TICK)


@pytest.mark.parametrize(("fault", "tries"), [(404, 1), (302, 1), ("echo", 2)])
def test_a_failure_is_reported_without_the_address(chat, make_run, tmp_path, capsys, fault, tries):
    chat.answers = [fault] * 9
    sink = Webhook(chat.url)
    make_run(sinks=[LogFile(), sink], config={"sink": sink, "webhook": chat.url}).close()
    err = capsys.readouterr().err
    assert "sink Webhook raised" in err
    assert len(chat.tries) == tries
    files = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert not any("s3cret" in text for text in [err, repr(sink), *files])


@pytest.mark.parametrize(
    ("url", "chosen", "error", "words"),
    [
        (None, None, TypeError, "url is a NoneType"),
        ("127.0.0.1/s3cret", None, ValueError, "not a web address"),
        ("file:///s3cret", None, ValueError, "not a web address"),
        ("http://127.0.0.1/s3cret x", None, ValueError, "no spaces"),
        ("http://127.0.0.1:s3cret/", None, ValueError, "not a web address"),
        ("http://me:s3cret@127.0.0.1/", None, ValueError, "user name"),
        ("http://127.0.0.1/s3cret", [], ValueError, "kinds is empty"),
        ("http://127.0.0.1/s3cret", 3, TypeError, "kinds=3"),
    ],
)
def test_bad_arguments(url, chosen, error, words):
    with pytest.raises(error, match=words) as raised:
        Webhook(url, chosen)
    assert "s3cret" not in str(raised.value)


def test_a_post_has_no_credential_of_an_errors_text(chat, make_run):
    run = make_run(sinks=[Webhook(chat.url)])
    run.publish(evbus.Alert(kind="mine", text="retrying with api_key=hunter2", step=0))
    with pytest.raises(OSError, match="hunter2"), run:
        raise OSError("cannot reach postgres://me:hunter2@db/runs")
    assert "postgres://me:[redacted]@db/runs" in str(chat.posts)
    assert kinds(chat) == ["mine", "end"]
    assert "hunter2" not in str(chat.posts)
