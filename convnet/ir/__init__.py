"""Holds the intermediate representation: a typed graph of ops, and its rewrites."""
