"""Accelerators: values and times that are read without waiting for the device."""
