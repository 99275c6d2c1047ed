"""The base classes of the tasks. A new objective derives from `PretrainTask`, and a new head from `FinetuneTask`."""
