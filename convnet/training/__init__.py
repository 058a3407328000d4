"""Trains networks. `run.run_training` sets up a run from its settings, and drives a `Trainer` to the last step."""
