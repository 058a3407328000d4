"""Implements `convnet report`."""

from argparse import Namespace

from convnet.reports.page import write_report


def run(arguments: Namespace) -> None:
    write_report(arguments.run, arguments.output, arguments.overwrite, arguments.device)
