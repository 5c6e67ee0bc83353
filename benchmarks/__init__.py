"""Timings beside other software, and published results."""
