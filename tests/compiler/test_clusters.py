"""A cluster must fit in one GPC, so fewer blocks run at once than there are multiprocessors."""

import pytest

from tests.making import SUITES, matmul
from tests.workers.harness import in_emulator
from warptune import InputError, read_workloads
from warptune_compiler.build import functions
from warptune_compiler.space import ESTIMATE, Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space, template_of
from warptune_workers.devices import find_device
from warptune_workers.probe import describe_gpus

SM_90 = parse_target("sm_90")
EVEN = parse_target({"kind": "cuda", "arch": "sm_90", "clusters": [66, 42, 32, 24, 18, 16, 16]})


def test_the_driver_is_asked_how_many_clusters_fit():
    target = in_emulator("sm_90", describe_gpus).usable[0].target
    assert target.clusters == EVEN.clusters
    assert parse_target(target.to_json()) == target
    assert in_emulator("sm_80", describe_gpus).usable[0].target.clusters == ()


@pytest.mark.gpu
def test_a_real_card_says_how_many_clusters_fit():
    target = find_device("cuda").target
    assert bool(target.clusters) == (target.capability >= 90)
    assert all(0 < n * size <= target.multiprocessors for size, n in enumerate(target.clusters, 2))


@pytest.mark.parametrize("clusters", [4, [66], [1.5] * 7, "66"])
def test_malformed_counts_are_refused(clusters):
    with pytest.raises(InputError, match="seven whole numbers"):
        parse_target({"kind": "cuda", "arch": "sm_90", "clusters": clusters})


@pytest.mark.parametrize(
    ("target", "size", "blocks"), [(SM_90, 2, 132), (SM_90, 4, 120), (EVEN, 4, 128)]
)
def test_a_persistent_grid_has_only_clusters_that_fit(target, size, blocks):
    workload = matmul(4096, 4096, 4096, "bfloat16")
    schedule = Schedule("matmul_wgmma", {"persistent": True, "cluster": size, "cluster_n": 1})
    ((_, function),) = functions(
        workload, target, search_space(workload, target).complete(schedule)
    )
    assert function.body[0].blocks.high == blocks


def test_the_estimate_counts_a_last_cluster_that_runs_alone():
    workload = matmul(256, 1024, 8192, "float16")  # 16 tiles
    knobs = {"tile_m": 128, "tile_n": 128, "tile_k": 64, "consumers": 2, "stages": 6}
    knobs |= {"producer": "warp", "split_k": 8, "reduction": "cluster", "overlap": False}
    templates = [template_of(workload, target, "matmul_wgmma") for target in (SM_90, EVEN)]
    config = {knob.name: knob.values[0] for knob in templates[0].knobs} | knobs
    fifteen, sixteen = (template.features(config) for template in templates)
    assert fifteen["waves"] > 1 == sixteen["waves"]
    assert fifteen[ESTIMATE] > 1.3 * sixteen[ESTIMATE]


@pytest.mark.parametrize("target", [SM_90, EVEN])
def test_a_default_with_a_block_for_each_multiprocessor_has_clusters_that_fit(target):
    clustered = []
    for workload in read_workloads(SUITES / "h100.json")[10:19]:
        *_, (_, function) = functions(workload, target, search_space(workload, target).default)
        launch = function.body[-1]
        if launch.cluster > 1 and launch.blocks.high <= target.multiprocessors:
            clustered.append(launch)
    assert len(clustered) >= 3
    for launch in clustered:
        assert launch.blocks.high // launch.cluster <= target.resident_clusters(launch.cluster)
