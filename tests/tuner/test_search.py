import math
import statistics
from dataclasses import dataclass
from random import Random

import pytest

from warptune_compiler.space import ESTIMATE, Knob, Schedule, Space
from warptune_tuner.budget import Progress, next_search
from warptune_tuner.device_model import learn
from warptune_tuner.search import Observation, Related, Search, batch_size
from warptune_tuner.trials import PastSearch, thinned


@dataclass(frozen=True)
class Bowl:
    """Times rise with the distance from `centre`. A corner of it is invalid."""

    centre: tuple[int, ...] = (6, 1, 5, 2, 7)
    side: int = 9
    hints: bool = False
    name: str = "bowl"

    @property
    def knobs(self):
        return [Knob(f"x{i}", tuple(range(self.side))) for i in range(len(self.centre))]

    def default(self):
        return {knob.name: 0 for knob in self.knobs}

    def why_invalid(self, config):
        return "too much" if config["x0"] + config["x1"] > 1.5 * self.side else None

    def features(self, config):
        return {ESTIMATE: self.time(config)} if self.hints else {}

    def time(self, config):
        return 1 + math.dist(self.centre, [config[knob.name] for knob in self.knobs])


def run(family, trials, seed=0, measure=None, **options):
    search, seen = Search(Space((family,)), seed, **options), []
    while asked := search.ask(min(batch_size(len(seen)), trials - len(seen))):
        told = [Observation(each, (measure or family.time)(each.knobs)) for each in asked]
        search.tell(told)
        seen += told
    return search, seen


def best(seen):
    return min(each.latency_us for each in seen)


def test_it_starts_from_the_default_and_asks_only_for_new_valid_schedules():
    _, seen = run(Bowl(), 80)
    assert seen[0].schedule == Schedule("bowl", Bowl().default())
    assert len({each.schedule for each in seen}) == 80
    assert not any(Bowl().why_invalid(each.schedule.knobs) for each in seen)


def test_a_seed_decides_everything():
    assert run(Bowl(), 32, seed=3)[1] == run(Bowl(), 32, seed=3)[1] != run(Bowl(), 32, seed=4)[1]


def test_it_beats_random_search():
    bowl, rng = Bowl(), Random(0)
    blind = [min(bowl.time(Space((bowl,)).sample(rng).knobs) for _ in range(64)) for _ in range(20)]
    assert statistics.mean(
        best(run(bowl, 64, seed)[1]) for seed in range(3)
    ) < 0.7 * statistics.mean(blind)


@pytest.mark.parametrize(
    "measure", [lambda _: None, lambda _: 0.0, lambda config: None if config["x0"] else 0.0]
)
def test_it_survives_failures_and_zero_times(measure):
    assert len(run(Bowl(), 40, measure=measure)[1]) == 40


@pytest.mark.parametrize(("side", "count"), [(1, 1), (2, 4), (5, 24)])
def test_a_tiny_space_is_used_up_exactly(side, count):
    assert len(run(Bowl((0, 0), side), 100)[1]) == count


def test_a_resumed_search_repeats_nothing_that_is_measured_or_under_way():
    bowl = Bowl((1, 1), 4)
    seen = run(bowl, 10)[1]
    foreign = Observation(Schedule("gone", {}), 1.0)
    rest = run(
        bowl, 100, history=[*seen[:6], foreign], pending=[each.schedule for each in seen[6:]]
    )[1]
    assert len(rest) == 6
    assert not {each.schedule for each in rest} & {each.schedule for each in seen}


def test_an_estimate_orders_the_first_batch():
    assert best(run(Bowl(hints=True), 4)[1]) < 2.1


def test_neighbours_help_and_misleading_ones_do_little_harm():
    def after(centre, trials):
        other = Bowl(centre)
        seen = sorted(run(other, 64)[1], key=lambda each: each.latency_us)
        related = Related([seen[0].schedule], learn([PastSearch(Space((other,)), {}, seen)]))
        return statistics.mean(
            best(run(Bowl(), trials, seed, related=related)[1]) for seed in range(3)
        )

    assert after((6, 1, 5, 2, 6), 12) < 0.6 * statistics.mean(
        best(run(Bowl(), 12, seed)[1]) for seed in range(3)
    )
    assert after((0, 8, 0, 8, 0), 96) < 2


def test_it_predicts_times_and_notices_convergence():
    search, seen = run(Bowl((2, 2, 2), 6), 24)
    assert not search.converged
    near, far = search.predict(
        [Schedule("bowl", dict.fromkeys(("x0", "x1", "x2"), x)) for x in (2, 0)]
    )
    assert best(seen) <= near < far
    assert run(Bowl((2, 2, 2), 6), 104)[0].converged


def test_the_budget_goes_where_the_total_will_fall_most():
    light, heavy = Progress(1, [10.0] * 8), Progress(20, [10.0] * 8)
    assert next_search([light, heavy]) == 1
    assert next_search([heavy, Progress(1, [])]) == 1
    assert next_search([Progress(2, [10.0] * 200), light]) == 1
    assert next_search([Progress(1, [10.0] * 32), Progress(1, [20.0] * 16 + [10.0] * 16)]) == 1


def test_thinning_keeps_the_first_and_spans_the_rest():
    assert thinned(range(100), 6) == [0, 1, 2, 3, 51, 99]
    assert thinned(range(6), 6) == list(range(6))
    assert all(len(set(thinned(range(size), 9))) == min(size, 9) for size in range(30))
