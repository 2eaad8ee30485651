"""The `system/` series: the machine's load and memory."""
