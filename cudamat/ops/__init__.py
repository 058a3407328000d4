"""Implements ops on buffers for both back ends, with a module per family. It is internal, and may change.

An op checks shapes once and picks a kernel. The network ops return launches, which can run many times or go into a
`Program`. The ops in `matrices`, `routines` and `local_norm` take their sizes at run time, and submit their work.
"""
