"""A process that decodes photos: it answers each pickled job on its input with the problems, and then the bytes."""

import pickle
import signal
import sys
import warnings

from convnet.photos.decoding import decode_all


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent decides when to stop, and closes the pipes
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):
        pixels, problems = decode_all(*pickle.load(sys.stdin.buffer))
        pickle.dump(problems, sys.stdout.buffer)
        sys.stdout.buffer.write(pixels)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
