"""How the process ends, and closing what is open before it does."""
