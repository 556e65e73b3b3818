site_name: tensordict, typed
site_description: Typed containers that hold many tensors and act like one
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., stubs]
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]

validation:
  anchors: warn

nav:
  - index.md
  - choosing.md
  - Containers: [tensordict.md, tensorclass.md, typed_tensordict.md, lazy_stack.md, non_tensor.md]
  - Checking: [typing.md, strict.md, dry_runs.md, debugging.md]
  - Computing: [devices.md, arithmetic.md, sequences.md, modules.md, data_loading.md, compiling.md, torch_func.md, distributed.md]
  - Data: [storage.md, schemas.md, hdf5_zarr.md, redis.md, conversions.md, tables.md, pickles.md, formats.md]
  - Switching: [switching.md, from_dataclass.md, compatibility.md]
  - Reference: [api.md, operations.md, performance.md, architecture.md, import_effects.md, new_backend.md]
