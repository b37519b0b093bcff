site_name: keras_qdq
site_dir: build/site
strict: true
theme: readthedocs
nav:
  - index.md
  - guide.md
  - models.md
  - export.md
  - microcontrollers.md
  - language-models.md
  - ops.md
  - reference.md
  - measurements.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
