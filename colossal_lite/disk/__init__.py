"""Writing that survives a crash, and a second writer."""
