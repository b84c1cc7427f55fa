"""The subcommands of `llmv`; each has `add_flags(parser)` and `run(args)`."""
