"""`run_grad_check`."""

from argparse import Namespace
from collections import Counter

import h5py
import numpy as np

from convnet.formats import checkpoint
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import Precision
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.runs.saved import SavedRun, own_checkpoint
from convnet.ir.parameters import TrainingStore
from convnet.support.errors import concerning
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.support.terminal import say
from convnet.training.checking.checker import Checker, Finding, epsilons_of
from cudamat.ops.optimizer import Rule
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    model = read_config(arguments.model, schema.Model)
    if start := own_checkpoint(model, arguments.model):
        SavedRun(start).bind(model, arguments.model)
    with concerning(arguments.model):
        network = Network(model)
        marked = [edge for edge in network.edges if edge.config.grad_check]
        epsilons = {edge: epsilons_of(edge) for edge in marked or network.edges}
    guard = OverwriteGuard(
        "run_grad_check", [arguments.output], arguments.overwrite, [arguments.model, *input_paths(model), start]
    )
    store = TrainingStore(get_device(arguments.device), dict.fromkeys(network.parameters, Rule()), Precision())
    with concerning(arguments.model):
        if start:
            checkpoint.load(start, store)
        else:
            initialize(store, model)
        checker = Checker(network, store, arguments.batch_size)
    say(f"Checking {start or 'the initial weights'} on {store.device}, with {arguments.batch_size} random samples.")
    if not marked:
        say("No edge has grad_check, so all are checked.")
    failed, uses = [], Counter[str]()
    with guard.replacing_hdf5() as file, np.errstate(all="ignore"):
        for edge, steps in epsilons.items():
            uses[edge.name] += 1
            name = edge.name if uses[edge.name] == 1 else f"{edge.name}#{uses[edge.name]}"
            if reason := checker.why_not(edge):
                say(f"{name}: {reason}")
                continue
            findings = checker.check(edge)
            file[f"{name}_epsilon_values"] = np.array(steps, np.float32)
            for finding in findings:
                _report(file, name, finding)
            if not all(finding.passes for finding in findings):
                failed.append(name)
    verdict = f"Failed: {', '.join(failed)}." if failed else "No edge failed."
    say(f"{verdict} Wrote {arguments.output}.")
    return 1 if failed else 0


def _report(file: h5py.File, name: str, finding: Finding) -> None:
    part, indices, elements, whole, _ = finding
    file[f"{name}_{part}_analytical"] = elements.analytical.astype(np.float32)
    file[f"{name}_{part}_numerical"] = elements.numerical.astype(np.float32)
    if part != "source" and indices[-1] >= len(indices):  # they are not the first ones
        file[f"{name}_{part}_indices"] = indices
    errors = f"{elements.error():.1e} in {len(indices)} values, {whole.error():.1e} along the gradient"
    say(f"{name} {part}: {finding.verdict} (off by {errors})", flush=True)
