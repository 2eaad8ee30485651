"""`Run`, and the wiring of its bus."""
