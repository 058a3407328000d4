"""A step as a graph of ops: building it, differentiating it, improving it, and lowering it to launches."""
