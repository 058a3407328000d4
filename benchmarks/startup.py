"""Times run_convnet.py from its launch to the end of its first step, with an empty kernel cache and with a warm one."""

import argparse
import statistics
import tempfile
from pathlib import Path

import workloads


def measure(name: str, arguments: argparse.Namespace, scratch: Path) -> workloads.Figures:
    model = workloads.bare_model(name, arguments.precision)
    model.max_iter = model.print_after = 1
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        workloads.add_random_data(model, workloads.batch_size_of(name, arguments), Path(folder))
        empty, *warm = (
            workloads.time_log_lines(model, arguments, Path(folder), CUDAMAT_CACHE_DIR=f"{folder}/cache")[0]
            for _ in range(1 + arguments.repeats)
        )
    return {"empty_cache_s": round(empty, 2), "warm_cache_s": round(statistics.median(warm), 2)}


if __name__ == "__main__":
    parser = workloads.parser_for(__doc__, workloads.WORKLOADS, any_model=True)
    workloads.add_precision(parser)
    parser.add_argument("--repeats", type=workloads.positive_int, default=3, help="warm runs to take the median of")
    workloads.report(parser, workloads.WORKLOADS, measure)
