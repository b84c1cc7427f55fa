"""A reward model for `lerobot-score`, which finds these modules by their names. See docs/robots.md."""
