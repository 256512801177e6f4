site_name: mlejax
site_description: Maximum likelihood on JAX
site_dir: build/site

theme:
  name: readthedocs

nav:
  - index.md
  - Basics:
      - Writing a model: models.md
      - Data: data.md
      - Reading a fit: fits.md
      - Inference: inference.md
      - Troubleshooting: troubleshooting.md
      - Coming from other packages: coming-from.md
  - Topics:
      - Distributions and censoring: distributions.md
      - Random effects: random-effects.md
      - Many datasets: many-datasets.md
      - Large data and GPUs: large-data.md
      - Plots: plots.md
      - Saving: saving.md
  - Reference:
      - API reference: reference.md
      - Performance: performance.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
