"""Run folders, and the commands around them: `llmv doctor`, `sweep`, `report` and `inspect`."""
