site_name: gpu-fabric
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins: [search]
markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Set up:
      - how-to/install.md
      - how-to/publishers.md
      - how-to/nvlink.md
      - how-to/containers.md
      - how-to/node-images.md
      - how-to/aws.md
      - how-to/gpu-operator.md
      - how-to/gitops.md
      - how-to/languages.md
  - Operate:
      - how-to/vms.md
      - how-to/tenants.md
      - how-to/change.md
      - how-to/gpu-faults.md
      - how-to/monitor.md
      - how-to/debug.md
      - how-to/upgrade.md
      - how-to/lab.md
  - Understand:
      - concepts/architecture.md
      - concepts/node-life.md
      - concepts/vm-path.md
      - concepts/binder.md
      - concepts/security.md
  - Look up:
      - reference/keys.md
      - reference/commands.md
      - reference/status.md
      - reference/reasons.md
      - reference/metrics.md
      - reference/support-table.md
      - reference/limits.md
      - reference/formats.md
      - evidence.md
