"""Compiles a graph of ops into a program for one device."""
