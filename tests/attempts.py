"""What a run directory says of its attempts."""

import json


def statuses(folder):
    return [each["status"] for each in json.loads((folder / "run.json").read_text())["attempts"]]
