site_name: vecenv
site_dir: build/site
use_directory_urls: false  # so that the site can be read from disk

theme:
  name: material
  font: false  # it would come from the network
  features: [navigation.sections, content.code.copy]

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: docs.mk
not_in_nav: README.zh.md

nav:
  - vecenv: README.md
  - Guides:
      - guides/installing.md
      - guides/switching.md
      - guides/other-stacks.md
      - guides/agents.md
      - guides/unedited-scripts.md
      - guides/evaluation.md
      - guides/branching.md
      - guides/examples.md
      - guides/recovery.md
      - guides/preemption.md
      - guides/debugging.md
      - guides/hangs.md
      - guides/memory.md
      - guides/doctor.md
      - guides/performance.md
      - guides/first-ready.md
      - guides/gpus.md
      - guides/native-envs.md
      - guides/c-learner.md
      - guides/servers.md
      - guides/troubleshooting.md
  - Reference:
      - Overview: reference/index.md
      - reference/options.md
      - reference/python.md
      - reference/errors.md
      - reference/differences.md
      - reference/other-stacks.md
      - reference/commands.md
      - reference/recovery.md
      - reference/saving.md
      - reference/supervision.md
      - reference/limits.md
      - reference/acceleration.md
      - reference/gpus.md
      - reference/native-envs.md
      - reference/c-api.md
      - reference/protocol.md
      - speed.md
      - CHANGELOG.md
  - Internals:
      - internals/architecture.md
      - internals/design.md
      - CONTRIBUTING.md
