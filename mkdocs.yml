site_name: llmv-rl
site_description: Dense rewards for reinforcement learning, from an LLM as a verifier
site_dir: build/site
exclude_docs: "*.py*"

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Verifiers:
      - The verifier: verifier.md
      - Styles of asking: styles.md
      - Tournaments: tournaments.md
      - Rubrics and explanations: rubrics.md
      - Auditing: auditing.md
      - Served judges: served-judges.md
      - What the judge sees: judge-input.md
  - Rewards:
      - Rewards in a trainer: rewards.md
      - Choosing a mode: modes.md
      - The guarded reward: guard.md
      - The reward service: service.md
      - verl, OpenRLHF and tinker: other-trainers.md
      - Stable-Baselines3: sb3.md
      - LeRobot datasets: lerobot.md
  - Recipes:
      - The GRPO recipe: grpo.md
      - DSRL-SAC on LIBERO: dsrl.md
      - Sweeps and the paper: sweeps.md
  - Evidence:
      - What has been run: status.md
      - Evidence: evidence.md
  - API: api.md
  - Project:
      - Upgrading: upgrading.md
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
            # Whatever the manual names is promised, so api.md lists each member that is shown.
            members: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
