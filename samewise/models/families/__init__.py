"""A module for each family, with `build(root)` and optionally `RENAMES` of its tensors."""
