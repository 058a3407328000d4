import numpy as np
import pytest
from engines import CPU, assert_matches, each_type, run

from cudamat.ops.channels import Piece, assemble
from cudamat.ops.epilogue import Activation, Epilogue
from cudamat.runtime.errors import ShapeError

# For each piece: its source's channels, or 0 for zeros; the first that it takes; and how many.
CASES = {
    "aligned": [(32, 8, 16), (0, 0, 8), (8, 0, 8)],
    "odd": [(3, 0, 3), (21, 5, 13), (0, 0, 2), (1, 0, 1)],
    "one cut": [(40, 37, 2)],
    "zeros around": [(0, 0, 5), (7, 0, 7), (0, 0, 30)],
}


@each_type
@pytest.mark.parametrize("case", CASES)
def test_pieces_are_concatenated(engine, rng, case):
    pieces, parts = [], []
    for channels, first, count in CASES[case]:
        source, values = engine.random(rng, (3, 5, 7, channels)) if channels else (None, np.zeros((3, 5, 7, count)))
        pieces.append(Piece(source, first, count))
        parts.append(values[..., first : first + count])
    joined = np.concatenate(parts, 3)
    (addend, addend_values), out = engine.random(rng, joined.shape), engine.poisoned(joined.shape)
    run(assemble(pieces, out, Epilogue(addend=addend, activation=Activation.RELU)))
    assert_matches(out, np.maximum(joined + addend_values, 0))


@pytest.mark.parametrize(("first", "count", "message"), [(2, 3, "no 3 channels from 2"), (0, 2, "do not make")])
def test_pieces_that_do_not_fit_are_refused(cpu, first, count, message):
    engine = CPU._replace(device=cpu)
    with pytest.raises(ShapeError, match=message):
        assemble([Piece(engine.poisoned((1, 1, 1, 4)), first, count)], engine.poisoned((1, 1, 1, 3)))
