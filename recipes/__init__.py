"""Training recipes. Installed as `llmv_recipes`."""
