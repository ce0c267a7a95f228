"""`record` and `run` put this folder on a command's PYTHONPATH. It uses only the standard library."""
