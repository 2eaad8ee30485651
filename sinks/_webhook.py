"""Alerts and the run's end, posted to a chat. It uses only what any sink of yours could."""

from __future__ import annotations

import html
import json
import re
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any, Final
from urllib.parse import urlsplit

from evbus._values.redaction import redact_text
from evbus.sinks._base import Note, Row, RunInfo, Sink

_GAP_S: Final = 10.0  # between posts
_TIMEOUT_S: Final = 5.0
# With the end and the run's name, these fit Discord's 2,000 characters.
_MOST_ALERTS: Final = 5
_LONGEST_LINE: Final = 260
_ZERO_WIDTH_SPACE: Final = "\u200b"


class Webhook(Sink):
    """Posts alerts and the run's end as JSON that Slack and Discord show as text.

    It posts at most once in ten seconds, and once more at the end. Alerts wait for the next post.

    Args:
        url: The webhook's address. It is a secret, so no message or file has it.
        kinds: The kinds of alert to post, and `"end"` for the run's end. By default, all.
    """

    def __init__(self, url: str, kinds: Iterable[str] | None = None) -> None:
        self._url, self._kinds = _checked_url(url), _checked_kinds(kinds)

    def open(self, info: RunInfo) -> None:
        info.extra_notes.add("tick")
        folder = f"{info.directory} on " if info.directory else ""
        self._run = folder + socket.gethostname()
        self._waiting: list[dict[str, Any]] = []
        self._more = 0  # alerts that the next post has no room for
        self._has_ended = False
        self._next_post = 0.0
        self._outage: str | None = None

    def write(self, rows: Sequence[Row]) -> None:
        """Values are not posted."""

    def note(self, note: Note) -> None:
        if note.kind == "alert" and self._wants(kind := note.data["kind"]):
            if len(self._waiting) < _MOST_ALERTS:
                said = redact_text(note.data["text"])
                self._waiting.append({"kind": kind, "step": note.step, "text": said})
            else:
                self._more += 1
        elif note.kind == "end":
            if self._wants("end") and not self._has_ended:  # a call that raises is made again
                said, error = redact_text(note.text), note.data["error"]
                ending = {"status": note.data["status"], "error": error and redact_text(error)}
                self._waiting.append({"kind": "end", "step": note.step, "text": said} | ending)
            self._has_ended = True
            self._post()
        elif note.kind == "tick" and time.monotonic() >= self._next_post:
            self._post()
        elif note.kind == "tick" and self._outage:
            # A tick that returns would tell the run that the outage is over.
            raise ConnectionError(self._outage)

    def close(self) -> None:
        if self._waiting:
            kinds = ", ".join(event["kind"] for event in self._waiting)
            raise RuntimeError(f"these may never have reached the webhook: {kinds}")

    def _wants(self, kind: str) -> bool:
        return self._kinds is None or kind in self._kinds

    def _post(self) -> None:
        """An `OSError` tells the run that the fault may pass, so then the alerts are kept."""
        if not self._waiting:
            return
        try:
            status = _send(self._url, _message(self._run, self._waiting, self._more))
            is_busy = status in (408, 429) or status >= 500
            self._outage = f"the webhook answered {status}" if is_busy else None
        except TimeoutError:  # while waiting for the answer; urllib wraps one while connecting
            self._outage = f"the webhook gave no answer in {_TIMEOUT_S:g} s, so a post may repeat"
        except Exception as error:  # its text may have the address, so only its type is shown
            cause = getattr(error, "reason", error)
            cause = cause if isinstance(cause, Exception) else error
            self._outage = f"the webhook cannot be reached ({type(cause).__name__})"
        self._next_post = time.monotonic() + _GAP_S
        if self._outage:
            raise ConnectionError(self._outage)
        self._waiting, self._more = [], 0
        if status >= 300:
            raise ValueError(f"the webhook refused a post with status {status}; check its url")


def _message(run: str, events: list[dict[str, Any]], more: int) -> dict[str, Any]:
    lines = [f"evbus: {run}", *(f"[{e['kind']}] step {e['step']:,}: {e['text']}" for e in events)]
    if more:
        lines.append(f"Alerts left out: {more:,}. They are in alerts.jsonl.")
    text = "\n".join(map(_harmless, lines))
    return {
        # For Slack, where a mention or a link is between angle brackets.
        "text": html.escape(text, quote=False),
        "mrkdwn": False,
        # For Discord, where only a code block is free of Markdown.
        "content": f"```\n{text}\n```",
        "allowed_mentions": {"parse": []},
        # For programs.
        "evbus": {"run": run, "events": events, "left_out": more},
    }


def _harmless(line: str) -> str:
    """One short line, which neither mentions anyone nor ends a code block."""
    line = " ".join(line.encode(errors="backslashreplace").decode().split())
    line = re.sub("[@`]", rf"\g<0>{_ZERO_WIDTH_SPACE}", line)
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."


def _send(url: str, message: dict[str, Any]) -> int:
    """The answer's status. A redirect is not followed, as that would drop the message."""
    from urllib import request  # which is slow to import

    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
        opener.add_handler(handler)
    headers = {"Content-Type": "application/json", "User-Agent": "evbus"}
    post = request.Request(url, json.dumps(message).encode(), headers)
    with opener.open(post, timeout=_TIMEOUT_S) as answer:
        return int(answer.status)


def _checked_url(url: object) -> str:
    """These errors do not show the value, as a traceback goes to the run's log."""
    if not isinstance(url, str):
        raise TypeError(f"url is a {type(url).__name__}; pass the webhook's address as a string")
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not (is_address and re.fullmatch("[!-~]+", url)):
        raise ValueError("url is not a web address; pass https://..., in ASCII and with no spaces")
    if "@" in parts.netloc:
        raise ValueError("url has a user name before its host; pass one with its token in the path")
    return url


def _checked_kinds(kinds: object) -> frozenset[str] | None:
    if kinds is None:
        return None
    listed = list(kinds) if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    if not all(isinstance(kind, str) for kind in listed):
        raise TypeError(f"kinds={kinds!r} is not a list of names; pass such as ['stall', 'end']")
    if not listed:
        raise ValueError("kinds is empty, so nothing would be posted; pass such as ['end']")
    return frozenset(map(str, listed))
