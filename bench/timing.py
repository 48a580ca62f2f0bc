"""The one benchmark. `session.Session` parametrises it over case, then round, then rival."""

from typing import Any


def test_turn(benchmark: Any, turn: Any, contest: Any) -> None:
    contest.take_turn(turn.rival, benchmark)
