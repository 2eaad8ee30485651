"""Where the time went, which rank the others wait for, and the verdict."""
