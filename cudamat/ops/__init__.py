"""Operations on buffers, a module per family, for both back ends. Internal: it may change between releases.

An op checks shapes once and picks a kernel. The network ops return launches, to be run many times or put into a
Program; the ops in `matrices` take their sizes at run time, and run at once.
"""
