"""Tuning: check each config against the reference, time the correct ones, and record the winners."""
