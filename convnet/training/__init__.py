"""Training: the compiled steps, the loop around them, and a run's files and progress."""
