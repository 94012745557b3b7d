"""From a log's lines to `events`. Every quirk of a format ends here.

`reader` takes the `prefixes` off each line, and hands the rest to `tracebacks` and to the `forms` of single messages:
those of `torch_messages`, `launcher_messages` and `cluster_messages`.
"""
