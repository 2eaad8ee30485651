"""As much of W&B's server as its SDK needs to start, resume and end a run, on loopback."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HISTORY, SUMMARY = "wandb-history.jsonl", "wandb-summary.json"


class Remote:
    def __init__(self, project, name):
        self.project, self.name = project, name
        self.config, self.exit_codes, self.lines = "{}", [], {HISTORY: {}, SUMMARY: {0: "{}"}}
        self.requests = 0

    @property
    def rows(self):
        return [json.loads(line) for _, line in sorted(self.lines[HISTORY].items())]

    @property
    def status(self):
        return json.loads(self.lines[SUMMARY][0]).get("evbus/status")

    @property
    def charts(self):
        """The names that have an axis. The keys are numbers of protobuf fields."""
        metrics = json.loads(self.config)["_wandb"]["value"]["m"]
        return {each["1"] for each in metrics if each.keys() & {"4", "5"}}

    def steps(self, name):
        return [row["evbus/step"] for row in self.rows if name in row]

    def bucket(self):
        return {
            "id": f"{self.project}/{self.name}",
            "name": self.name,
            "displayName": self.name,
            "config": self.config,
            "summaryMetrics": self.lines[SUMMARY][0],
            "historyLineCount": len(self.rows),
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": {}}',
            "project": {"id": "p", "name": self.project, "entity": {"id": "e", "name": "me"}},
        }


class Server(ThreadingHTTPServer):
    """`runs` has them by project and id. Uploads of points are answered with `upload_status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.runs, self.upload_status = f"http://127.0.0.1:{self.server_port}", {}, 200
        self.lock = threading.Lock()

    def answer(self, path, body):
        if path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            return 200, {"data": self._graphql(operation, request.get("variables") or {})}
        if not path.endswith("/file_stream"):
            return 200, {}
        if self.upload_status == 200:
            run, request = self.runs[tuple(path.split("/")[-3:-1])], json.loads(body)
            for file, chunk in request.get("files", {}).items():
                run.lines.setdefault(file, {}).update(enumerate(chunk["content"], chunk["offset"]))
            if request.get("complete"):
                run.exit_codes.append(request.get("exitcode"))
        return self.upload_status, {}

    def _graphql(self, operation, given):
        key = given.get("project") or "uncategorized", given.get("name")
        if operation == "UpsertBucket":
            key = tuple(given["id"].split("/")) if given.get("id") else key
            run = self.runs.setdefault(key, Remote(*key))
            run.config, run.requests = given.get("config") or run.config, run.requests + 1
            return {"upsertBucket": {"bucket": run.bucket()}}
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self.runs[key].bucket() if key in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "Viewer" in operation:
            return {"viewer": {"id": "u", "entity": "me", "flags": "{}", "teams": {"edges": []}}}
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        with self.server.lock:
            status, answer = self.server.answer(self.path, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *arguments):
        pass
