"""Measurements: load, acceptance length, determinism and quality."""
