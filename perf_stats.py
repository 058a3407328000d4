"""Offers `convnet.perf_stats` under the name by which Toronto ConvNet's programs import it."""

from convnet.perf_stats import ReadTrainLog, ReadValLog

__all__ = ["ReadTrainLog", "ReadValLog"]
