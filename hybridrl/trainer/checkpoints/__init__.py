"""Whole checkpoints of any set of roles and states: saving, resuming, keeping and exporting them."""
