"""Calls that no kernel serves: counting, logging and describing them, and serving them with torch."""
