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
      - Find races and crash bugs: how-to/races.md
      - Test crashes and signals: how-to/crashes.md
      - Give peers a grace period: how-to/grace-periods.md
      - Check that children die: how-to/children.md
      - Compare start times: how-to/start-times.md
      - Debug a hang: how-to/hangs.md
      - See a failure on a timeline: how-to/timeline.md
      - Test torch.distributed: how-to/torch-distributed.md
      - Test JAX: how-to/jax.md
      - Test MPI code: how-to/mpi.md
      - Run on several machines: how-to/several-machines.md
      - Share GPUs and cores: how-to/gpus.md
      - Test a server: how-to/servers.md
      - Test a Django project: how-to/django.md
      - Use xdist and coverage: how-to/xdist-and-coverage.md
  - Moving from:
      - multiprocessing.Process: moving/multiprocessing-process.md
      - torch.multiprocessing: moving/torch-multiprocessing.md
      - MultiProcessTestCase: moving/multiprocesstestcase.md
      - DeepSpeed's DistributedTest: moving/deepspeed.md
      - pytest-forked: moving/pytest-forked.md
  - Reference:
      - All names: reference/index.md
      - reference/options.md
      - reference/writing-tests.md
      - reference/isolate.md
      - reference/preloading.md
      - reference/fixtures.md
      - reference/pytest-in-ranks.md
      - reference/plugins.md
      - reference/launching.md
      - reference/verdicts.md
      - reference/children.md
      - reference/collectives.md
      - reference/explore.md
      - reference/reuse.md
      - reference/roles.md
      - reference/launchers.md
      - The executor: reference/executor.md
      - reference/logs.md
      - reference/glossary.md
  - Explanation:
      - Guarantees: explanation/guarantees.md
      - explanation/platforms.md
      - explanation/limits.md
      - explanation/speed.md
  - Development:
      - development/contributing.md
      - development/architecture.md
      - development/design-notes.md
      - development/process-state.md
  - changelog.md
