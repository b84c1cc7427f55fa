site_name: llmv-rl
site_description: Dense rewards for reinforcement learning, from an LLM as a verifier
site_dir: build/site
exclude_docs: "*.py*"

nav:
  - Home: index.md
  - Quick start: quick-start.md
  - Rewards: rewards.md
  - The judge: judge.md
  - Steps and tournaments: steps-and-tournaments.md
  - Auditing: auditing.md
  - Served judges: served-judges.md
  - Other trainers: other-trainers.md
  - Robots: robots.md
  - The GRPO recipe: grpo.md
  - The DSRL recipe: dsrl.md
  - Sweeps and the paper: sweeps.md
  - Evidence: evidence.md
  - Reference: reference.md
  - Contributing: contributing.md

validation:
  links:
    anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_examples.py]
            # Whatever the manual names is promised, so reference.md lists each member that is shown.
            members: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
