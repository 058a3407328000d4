"""Runs a decoding worker, which answers each pickled job on its input with the images' bytes and then the errors."""

import pickle
import sys
import warnings

from convnet.data.images.transform import decode

WRITE_BYTES = 512 << 10  # This holds a few images, so that the parent is seldom woken.


def serve() -> None:
    warnings.simplefilter("ignore")
    with open(sys.stdout.fileno(), "wb", WRITE_BYTES) as answers:
        while True:
            try:
                transform, tasks = pickle.load(sys.stdin.buffer)
            except EOFError:  # The parent has ended.
                return
            problems = []
            for path, choice in tasks:
                pixels, problem = decode(transform, path, choice)
                answers.write(pixels)
                problems.append(problem)
            pickle.dump(problems, answers)
            answers.flush()


if __name__ == "__main__":
    serve()
