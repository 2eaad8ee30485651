"""Snapshots of scalars and configs, and the points and totals that scalars become."""
