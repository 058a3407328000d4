"""Implements `convnet report`."""

from argparse import Namespace

from convnet.reports.run_report import write_report


def run(arguments: Namespace) -> None:
    write_report(arguments.run, arguments.output, arguments.overwrite, arguments.device)
