"""MLflow's own server, on loopback. It can be taken away and brought back on the same port."""

import os
import subprocess
import sys

_SERVE = """
import sys, threading
from mlflow.server import app
from werkzeug.serving import make_server

port = 0
for order in sys.stdin:
    if order == "up\\n":
        server = make_server("127.0.0.1", port, app)
        port = server.server_port
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
    else:
        server.shutdown()
        thread.join()
    print("port", port, flush=True)
"""


class Server:
    def __init__(self, store_uri, folder):
        settings = {
            "_MLFLOW_SERVER_FILE_STORE": store_uri,
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=os.environ | settings,
            text=True,
        )

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def up(self):
        self.address = f"127.0.0.1:{self._order('up')}"

    def down(self):
        self._order("down")

    def _order(self, order):
        print(order, file=self._process.stdin, flush=True)
        return next(line for line in self._process.stdout if line.startswith("port ")).split()[1]
