"""The queue, the dispatch of events by type, and the worker for whatever may block."""
