"""Measuring what a build would serve, beside its peers and the ceilings of the device."""
