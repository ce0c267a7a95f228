"""Processes that run tasks which may crash or hang, on this machine or on a Ray cluster. They know no op."""
