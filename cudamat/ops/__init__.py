"""Operations on buffers, a module per family, for both back ends. Internal: it may change between releases.

An op checks shapes once and picks a kernel. The network ops return launches, to be run many times or put into a
Program; those in `matrices`, `routines` and `normalisation` take their sizes at run time, and submit their work.
"""
