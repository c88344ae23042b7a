site_name: bda_jax
site_dir: build/site
use_directory_urls: false
exclude_docs: "/*.py\n__pycache__/\n/results/tables/"
not_in_nav: /source/
# It adds the README, the changelog, the contributors' guide and the reference.
hooks: [docs/hooks.py]

nav:
  - Getting started:
      - index.md
      - install.md
      - glossary.md
      - commands.md
  - Your own images:
      - "Tutorial: your own photographs": tutorials/own_photographs.md
      - data.md
      - pretrained.md
      - any_backbone.md
      - predictions.md
      - uncertainty.md
      - labelling.md
      - defects.md
      - regression.md
      - "Tutorial: counting": tutorials/counting.md
  - Bayesian data augmentation:
      - The method: method.md
      - "Tutorial: your own generator": tutorials/own_generator.md
      - clusters.md
  - Gaussian processes:
      - "Tutorial: a GP in your own code": tutorials/gp_in_your_code.md
      - kernels_and_gps.md
      - "Tutorial: Bayesian optimisation": tutorials/bayesian_optimisation.md
  - Results:
      - results/augmentation.md
      - results/gps.md
      - results/pretrained.md
      - results/uncertainty.md
      - results/labelling.md
      - performance.md
      - benchmarks.md
  - The project:
      - changelog.md
      - contributing.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  titles_only: true
# The theme would not wrap the text in a table's cells.
extra_css: [site.css]

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 1
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
