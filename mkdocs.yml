site_name: nnft
site_description: Neural networks as field theories.
site_dir: out/site
strict: true
use_directory_urls: false # so that the pages open from the disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.superfences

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
            filters: ["!^_", "^__call__$"]
            show_attribute_values: false
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_bases: false
            show_source: false
            show_root_full_path: false
            docstring_section_style: list
            docstring_options: { warnings: false }

nav:
  - Start: index.md
  - The report: report.md
  - Networks: networks.md
  - Measuring: measuring.md
  - Kernels:
      - Guide: kernels.md
      - Coming from neural-tangents: neural-tangents.md
  - Finite width:
      - Phases and correlators: theory.md
      - The 1/width tensors: finite-width.md
      - Any architecture: any-network.md
      - Depth in any network: propagation.md
      - Coarse-graining: coarse-graining.md
      - Training and sweeps: training.md
  - Your own models:
      - Guide: models.md
      - Converting a model: converting.md
  - Fields:
      - Free fields: fields.md
      - Interactions: interactions.md
      - Conformal fields: conformal.md
      - Vortices: vortices.md
  - Worldsheet:
      - Guide: worldsheet.md
  - Learners:
      - Guide: learners.md
      - Theory: learner-theory.md
  - Reference:
      - Conventions: conventions.md
      - Files and limits: files.md
      - Clusters, GPUs and checkpoints: scaling.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Sources: references.md
  - API:
      - nnft: api/nnft.md
      - nn: api/nn.md
      - activations: api/activations.md
      - kernels: api/kernels.md
      - theory: api/theory.md
      - models: api/models.md
      - fields: api/fields.md
      - worldsheet: api/worldsheet.md
      - learners: api/learners.md
      - sampling: api/sampling.md
      - plot: api/plot.md
      - report: api/report.md
      - errors: api/errors.md
