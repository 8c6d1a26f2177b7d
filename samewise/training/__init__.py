"""Trains a DFlash draft on a target model's own responses."""
