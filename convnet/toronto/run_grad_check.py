"""Checks a model's gradients against central differences, for `run_grad_check`."""

from collections import Counter
from pathlib import Path

import h5py
import numpy as np

from convnet.formats import checkpoint
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import input_paths, read_config
from convnet.formats.runs.saved import SavedRun, own_checkpoint
from convnet.inference.input_preprocessing import bind_to_run
from convnet.ir.stores import TrainingStore
from convnet.ir.values import Precision
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import log_progress
from convnet.support.overwrite_guard import OverwriteGuard
from convnet.training.checking.checker import Checker, Finding, epsilons_of
from cudamat.ops.optimizer import Rule
from cudamat.runtime.devices import get_device


def check_gradients(
    path: Path, output: Path, batch_size: int, overwrite: bool = False, device: str | None = None
) -> list[str]:
    """Checks the edges that have `grad_check`, or else all, and writes both gradients. Returns the edges that fail."""
    model = read_config(path, schema.Model)
    if start := own_checkpoint(model, path):
        bind_to_run(model, path, SavedRun(start))
    with concerning(path):
        network = Network(model)
        if not any(parameter.learns for parameter in network.parameters):
            raise ConvnetError("nothing can learn, as every edge has block_backprop or no weights; unfreeze an edge.")
        marked = [edge for edge in network.edges if edge.config.grad_check]
        epsilons = {edge: epsilons_of(edge) for edge in marked or network.edges}
    guard = OverwriteGuard("run_grad_check", [output], overwrite, [path, *input_paths(model), start])
    store = TrainingStore(get_device(device), dict.fromkeys(network.parameters, Rule()), Precision())
    with concerning(path):
        if start:
            checkpoint.load(start, store)
        else:
            initialize(store, model)
        checker = Checker(network, store, batch_size)
    log_progress(f"Checking {start or 'the initial weights'} on {store.device}, with {batch_size} random samples.")
    if not marked:
        log_progress("No edge has grad_check, so all are checked.")
    failed, uses = [], Counter[str]()
    with guard.replacing_hdf5() as file, np.errstate(all="ignore"):
        for edge, steps in epsilons.items():
            uses[edge.name] += 1
            name = edge.name if uses[edge.name] == 1 else f"{edge.name}#{uses[edge.name]}"
            if reason := checker.why_not(edge):
                log_progress(f"{name}: {reason}")
                continue
            findings = checker.check(edge)
            file[f"{name}_epsilon_values"] = np.array(steps, np.float32)
            for finding in findings:
                _report(file, name, finding)
            if not all(finding.passes for finding in findings):
                failed.append(name)
    verdict = f"Failed: {', '.join(failed)}." if failed else "No edge failed."
    log_progress(f"{verdict} Wrote {output}.")
    return failed


def _report(file: h5py.File, name: str, finding: Finding) -> None:
    part, indices, elements, whole, _ = finding
    file[f"{name}_{part}_analytical"] = elements.analytical.astype(np.float32)
    file[f"{name}_{part}_numerical"] = elements.numerical.astype(np.float32)
    if part != "source" and indices[-1] >= len(indices):  # They are not simply the first elements.
        file[f"{name}_{part}_indices"] = indices
    errors = f"{elements.error():.1e} in {len(indices)} values, {whole.error():.1e} along the gradient"
    log_progress(f"{name} {part}: {finding.verdict} (off by {errors})")
