site_name: pytest-mpharness
site_description: Test code that runs in many processes as you would any other.
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [tables.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - How to:
      - Test crashes and signals: how-to/crashes.md
      - Give peers a grace period: how-to/grace-periods.md
      - Check that children die: how-to/children.md
      - Compare start times: how-to/start-times.md
      - Debug a hang: how-to/hangs.md
      - Test torch.distributed: how-to/torch-distributed.md
      - Test a server: how-to/servers.md
      - Test a Django project: how-to/django.md
      - Use xdist and coverage: how-to/xdist-and-coverage.md
  - Moving from:
      - torch.multiprocessing: moving/torch-multiprocessing.md
      - MultiProcessTestCase: moving/multiprocesstestcase.md
      - DeepSpeed's DistributedTest: moving/deepspeed.md
      - pytest-forked: moving/pytest-forked.md
  - Reference:
      - All names: reference.md
      - options.md
      - writing-tests.md
      - preloading.md
      - fixtures.md
      - pytest-in-ranks.md
      - plugins.md
      - launching.md
      - verdicts.md
      - collectives.md
      - reuse.md
      - roles.md
      - The executor: executor.md
      - logs.md
  - Background:
      - Guarantees: guarantees.md
      - platforms.md
      - limits.md
      - speed.md
      - architecture.md
  - changelog.md
