import threading

from warptune_workers.node import protocol as p
from warptune_workers.node.outbox import Outbox
from warptune_workers.outcome import Outcome

LEASE = p.Lease(batch_id=1, attempt=1)


def result(position):
    return p.TrialResult(position=position, outcome=Outcome(schedule={}, status="fault"))


def test_trials_that_come_during_a_report_go_in_the_next_and_none_is_left_behind():
    reports, started, answered = [], threading.Event(), threading.Event()

    def deliver(report):
        reports.append([each.position for each in report.results])
        started.set()
        assert answered.wait(10)
        return p.ReportResponse(proceed=True)

    with Outbox(LEASE, deliver) as outbox:
        outbox.put(result(0))
        assert started.wait(10)
        for position in (1, 2, 3):
            assert outbox.put(result(position))
        answered.set()
    assert reports == [[0], [1, 2, 3]]
