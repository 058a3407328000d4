"""A whole recurrent edge in float64, twice: in NumPy, and by PyTorch.

`x` is (cases, steps, inputs), `initial` is (state and cell, stacks and directions, cases, hidden), and `weights` have
PyTorch's names and shapes. Each gives y, the final states, and a function from their gradients to those of the three.
"""

import numpy as np
from reference_cells import step

GATES = {"RNN_RELU": 1, "RNN_TANH": 1, "GRU": 3, "LSTM": 4}
TINY = 1e-30


def _slopes(cell, operands, of_h, of_c):
    """A unit's step reads only its own gates, so one complex step gives a derivative for all units."""
    hidden = of_h.shape[1]

    def along(moved, first):
        shifted = [operand.astype(complex) for operand in operands]
        shifted[moved][:, first : first + hidden] += 1j * TINY
        h, c = step(cell, *shifted)
        return (h.imag * of_h + c.imag * of_c) / TINY

    return [np.hstack([along(i, first) for first in range(0, x.shape[1], hidden)]) for i, x in enumerate(operands)]


def _sweep(cell, x, initial, lengths, weights, name):
    (h, c), y, taken = initial, np.zeros((*x.shape[:2], initial.shape[2])), []
    w, r, bias_w, bias_r = (weights.get(f"{role}_{of}{name}", 0) for role in ("weight", "bias") for of in ("ih", "hh"))
    for t in range(x.shape[1])[:: -1 if "reverse" in name else 1]:
        counts, operands = (t < lengths)[:, None], (x[:, t] @ w.T + bias_w, h @ r.T + bias_r, h, c)
        h, c = np.where(counts, step(cell, *operands), (h, c))
        y[:, t] = h * counts
        taken.append((t, counts, operands))

    def backward(dy, of_final, gradients):
        dx, (dh, dc) = np.zeros_like(x), of_final
        for t, counts, operands in reversed(taken):
            of_input, of_state, of_h, of_c = _slopes(cell, operands, (dh + dy[:, t]) * counts, dc * counts)
            dx[:, t], (dh, dc) = of_input @ w, np.where(counts, (of_h + of_state @ r, of_c), (dh, dc))
            for of, gradient, source in (("ih", of_input, x[:, t]), ("hh", of_state, operands[2])):
                gradients[f"weight_{of}{name}"] += gradient.T @ source
                if f"bias_{of}{name}" in gradients:
                    gradients[f"bias_{of}{name}"] += gradient.sum(0)
        return dx, (dh, dc)

    return y, (h, c), backward


def in_numpy(kind, x, initial, lengths, weights, masks=()):
    """`masks` multiply the inputs of the later stacks."""
    directions, final, stacks = 1 + ("weight_hh_l0_reverse" in weights), np.zeros_like(initial), []
    masks = dict(enumerate(masks, 1))
    for stack in range(initial.shape[1] // directions):
        x, parts, passes = x * masks.get(stack, 1), [], {}
        for number, way in enumerate(("", "_reverse")[:directions], stack * directions):
            y, final[:, number], passes[number] = _sweep(
                kind.removeprefix("RNN_"), x, initial[:, number], lengths, weights, f"_l{stack}{way}"
            )
            parts.append(y)
        x = np.concatenate(parts, 2)
        stacks.append(passes)

    def backward(dy, of_final):
        of_initial, gradients = np.zeros_like(initial), {name: 0 * value for name, value in weights.items()}
        for stack, passes in reversed([*enumerate(stacks)]):
            parts, dy = np.split(dy, directions, 2), 0
            for part, (number, pass_back) in zip(parts, passes.items(), strict=True):
                dx, of_initial[:, number] = pass_back(part, of_final[:, number], gradients)
                dy = dy + dx * masks.get(stack, 1)
        return dy, of_initial, gradients

    return x, final, backward


def in_torch(kind, x, initial, lengths, weights, masks=()):
    import torch
    from torch.nn.utils import rnn

    assert not masks
    is_both, is_lstm = "weight_hh_l0_reverse" in weights, kind == "LSTM"
    options = {"bias": "bias_hh_l0" in weights, "bidirectional": is_both, "batch_first": True, "dtype": torch.float64}
    options |= {"nonlinearity": kind[4:].lower()} if kind.startswith("RNN") else {}
    sizes = x.shape[2], initial.shape[3], initial.shape[1] // (1 + is_both)
    module = getattr(torch.nn, kind.split("_")[0])(*sizes, **options)
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    x, initial = (torch.tensor(value, requires_grad=True) for value in (x, initial))
    packed = rnn.pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
    y, final = module(packed, tuple(initial) if is_lstm else initial[0])
    y, _ = rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])
    final = torch.stack(final if is_lstm else (final, initial[1]))

    def backward(dy, of_final):
        torch.autograd.backward((y, final), (torch.tensor(dy), torch.tensor(of_final)))
        return x.grad.numpy(), initial.grad.numpy(), {name: p.grad.numpy() for name, p in module.named_parameters()}

    return y.detach().numpy(), final.detach().numpy(), backward
