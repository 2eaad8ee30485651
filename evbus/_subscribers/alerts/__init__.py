"""The checks that say when a run is broken."""
