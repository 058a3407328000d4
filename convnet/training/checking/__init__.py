"""Checks compiled gradients against central differences, for `run_grad_check`. See docs/guides/toronto.md."""
