"""Changes to a model that work under every plugin. Booster applies them; nothing in here is public."""
