"""The public events and media, and small tools that every other package uses."""
