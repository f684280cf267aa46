# `scripts/run mkdocs serve` shows the manual, with its search. The site loads nothing from elsewhere.
site_name: darknet-py
site_description: Run, train and convert Darknet's cfg and weights files, with the same numbers as C Darknet
strict: true
use_directory_urls: false
hooks: [scripts/site_hooks.py]

nav:
  - Tutorials: [index.md, first-model.md]
  - Jobs: [install.md, detect.md, cameras.md, data.md, training.md, pruning.md, convert.md, verify.md, migrating.md]
  - Reference: [commands.md, python.md, files.md]
  - Explanation: [how-yolo-works.md, speed.md, architecture.md]
not_in_nav: /repository/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
