"""Headless Chromium, driven through its DevTools pipe: no driver, no port and no network."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-back-forward-cache",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]


class Tab:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(1), b"", {}
        self._events, self.is_phone = [], False
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path, width=1280, height=900, *, phone=False, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": phone}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.is_phone = phone
        self._load("Page.navigate", url=path.as_uri())

    def leave_and_come_back(self):
        """With Back. The page is loaded anew, and the browser fills in its controls."""
        history = self.call("Page.getNavigationHistory")
        self._load("Page.navigate", url="about:blank")
        entry = history["entries"][history["currentIndex"]]
        self._load("Page.navigateToHistoryEntry", entryId=entry["id"])

    def press(self, x, y):
        if self.is_phone:
            self._touch("touchStart", (x, y))
            self._touch("touchEnd")
        else:
            self.drag((x, y), (x, y))

    def point_at(self, x, y):
        """A finger has to tap."""
        if self.is_phone:
            self.press(x, y)
        else:
            self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def drag(self, start, end):
        """With a finger on a phone, else with the mouse."""
        (x, y), (to_x, to_y) = start, end
        way = [(x + (to_x - x) * part / 4, y + (to_y - y) * part / 4) for part in range(1, 5)]
        if self.is_phone:
            self._touch("touchStart", start)
            for point in way:
                self._touch("touchMove", point)
                self.next_frame()  # a real finger's moves do not all come within one
            time.sleep(0.15)  # a finger lifted on the move flings, and the next tap only stops that
            self._touch("touchEnd")
            self.next_frame()  # the page learns how far it was scrolled when a frame begins
            return
        moves = [("mouseMoved", point) for point in way if start != end]
        self.point_at(x, y)
        for kind, (x, y) in [("mousePressed", start), *moves, ("mouseReleased", end)]:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def next_frame(self):
        self.evaluate("new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")

    def wait_for(self, condition):
        met = self.evaluate(f"""(async () => {{
            for (let i = 0; i < 3000 && !({condition}); i++)
                await new Promise((resume) => setTimeout(resume, 20));
            return Boolean({condition});
        }})()""")
        assert met, (condition, self.problems())

    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def problems(self):
        """Exceptions, console output, and whatever the page's security policy had to block."""
        return self._seen("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")

    def _load(self, method, **params):
        self._events.clear()
        self.call(method, **params)
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def _touch(self, kind, *points):
        touches = [{"x": x, "y": y} for x, y in points]
        self.call("Input.dispatchTouchEvent", type=kind, touchPoints=touches)

    def _seen(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has quit"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        self._events.append(json.loads(message))
        return self._events[-1]


@contextlib.contextmanager
def chromium(profile):
    flags = [*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] * (os.geteuid() == 0))]
    # Chromium wants the pipes as descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
