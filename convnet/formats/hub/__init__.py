"""Imports pretrained models from the Hugging Face Hub."""
