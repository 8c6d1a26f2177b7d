"""Plain data that the layers share. Nothing here imports torch."""
