"""evbus's own subscribers, a file each. `_run/wiring.py` lists them in order."""
