"""Services and Celery workers as real processes, over a real database and broker."""

import json

from tests.making import matmul
from tests.service.servers import TOKENS, WARPTUNE, Process, Service, free_port
from tests.waiting import until

TRIALS = 20


class Fleet:
    """One service to begin with. `exits` ends whatever it starts."""

    def __init__(self, db, broker, exits, **environment):
        self.db, self.broker, self._exits, self._port = db, broker, exits, free_port()
        self._environment = {**TOKENS, "WARPTUNE_LEASE_S": "3", **environment}
        self.service, self._acknowledged = self.serve(), {}

    def serve(self, port=None):
        arguments = (self.db, "--broker", self.broker.url)
        started = Service(*arguments, port=port or self._port, environment=self._environment)
        return self._exits.enter_context(started)

    def attach(self, broker_url=None, **environment):
        options = ["--server", self.service.url, "--broker", broker_url or self.broker.url]
        command = [*WARPTUNE, "worker", "--target", "cpu", *options]
        return self._exits.enter_context(
            Process(command, {"WARPTUNE_TOKEN": "worker-secret", **environment})
        )

    def health(self):
        return self.service.http.get("/healthz").json()

    def entry(self, worker):
        return next(
            (
                each
                for each in self.service.items("/v1/workers")
                if f":{worker.popen.pid}:" in each["name"]
            ),
            {},
        )

    def submit(self, k=24, trials=TRIALS):
        return self.service.client.submit(matmul(32, 32, k), "cpu", trials)

    def trials(self, task):
        """Whatever has been seen once must stay as it is."""
        listed = list(self.service.client.trials(task))
        known = self._acknowledged.setdefault(task.id, {})
        assert all(each in listed for each in known.values())
        known.update((each.id, each) for each in listed)
        return listed

    def mid_batch(self, task, worker):
        """Returns once the worker has reported a trial of this task, and is still busy."""
        until(
            lambda: (
                (me := self.entry(worker)).get("state") == "busy"
                and any(t.worker_id == me["id"] for t in self.trials(task))
            )
        )

    def assert_ends_whole(self, task):
        ended = self.service.client.wait(task, timeout=150)
        listed = self.trials(task)
        assert (ended.state, ended.trials_by_status, len(listed)) == (
            "done",
            {"ok": task.trials},
            task.trials,
        )
        assert len({json.dumps(each.schedule, sort_keys=True) for each in listed}) == task.trials
        assert self.service.client.load(ended.best).workload == task.workload
        return listed
