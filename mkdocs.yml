# Built by Zensical, which reads MkDocs' configuration.
site_name: nnplug
strict: true
exclude_docs: |
  /*.py
  __pycache__
theme:
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc:
      toc_depth: 3
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [spec, registry]
          options:
            extensions: [docs/constructors.py]
            filters: public
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Write a backend:
      - plugins.md
      - tensor-handles.md
      - subgraphs.md
      - devices.md
      - checking.md
      - attention.md
      - coverage.md
      - profiling.md
      - cache.md
      - compatibility.md
      - porting.md
  - Run models:
      - running.md
      - lengths.md
      - bundles.md
      - cli.md
      - tflite.md
      - onnx.md
      - onnx-ml.md
      - pytorch.md
      - opencl.md
      - opencl-gpu.md
      - onnxruntime.md
  - Reference:
      - glossary.md
      - operators.md
      - reference/declaring.md
      - reference/workloads.md
      - reference/memory.md
      - reference/graphs.md
      - reference/layers.md
      - reference/host.md
      - performance.md
      - limits.md
  - Project:
      - changelog.md
      - architecture.md
      - design.md
      - passes.md
      - contributing.md
