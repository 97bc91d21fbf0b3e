from itertools import chain, repeat

import pytest

pytest.importorskip("onnxruntime")

from warptune_service.optimizer import sessions


@pytest.mark.parametrize(("stalled_rounds", "is_disturbed"), [(0, False), (4, False), (5, True)])
def test_one_quiet_round_makes_a_timing_good(stalled_rounds, is_disturbed, monkeypatch):
    stalls = chain(repeat("it waited", stalled_rounds), repeat(None))
    monkeypatch.setattr(sessions, "watch_for_stalls", lambda: stalls.__next__)
    timer = sessions.Timer()
    timer.times_us([list], 1e-4)
    assert timer.was_disturbed == is_disturbed
