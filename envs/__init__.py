"""Tasks to train on. Installed as `llmv_envs`."""
