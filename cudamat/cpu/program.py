"""Runs the many short loops of a forward pass on the CPU."""

from collections.abc import Collection

from cudamat.cpu import loops
from cudamat.runtime.memory import Memory
from cudamat.runtime.memory_plan import Plan, plan_memory
from cudamat.runtime.program import Program


class TeamProgram(Program):
    """Keeps one team of threads ready through a run. They spin between loops, so its launches should not block."""

    def plan(self, keep: Collection[Memory]) -> Plan:
        """Reuses even the smallest temporary at once, while its bytes are still in the cache."""
        return plan_memory(self.launches, keep, smallest_shared=0)

    def __call__(self) -> None:
        loops.run_with_team(self.calls)
