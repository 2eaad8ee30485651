"""The training thread's side: each call reads a clock, takes a snapshot and publishes an event."""
