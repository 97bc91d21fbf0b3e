"""The database and a folder of bundles agree on which kernel answers a request."""

from contextlib import closing

import pytest

from tests.making import bundle_of, conv, gemv, matmul, span
from tests.service.filing import file_record
from warptune.internal.sources import open_source
from warptune_service.store import records
from warptune_service.store.database import Database
from warptune_workers.devices import cpu_device

ERROR = 1e-6
PLAIN, RANGED = matmul(8, 8, 8), matmul(span(1, 16), 8, 8)
MAY_ROUND, BOUND = matmul(8, 8, 9, allow_tf32=True), matmul(8, 8, 10, constants=["b"])
DIRECT = conv(4, 2, 2, "float32")
DECODING = gemv(span(1, 2), 8, 11, "float32", bias=True)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    with closing(Database(str(folder / "db"))) as database:
        for workload in (PLAIN, RANGED, MAY_ROUND, BOUND, DIRECT, DECODING):
            bundle = bundle_of(workload).with_error(ERROR)
            (folder / f"{workload.key}.wtk").write_bytes(bundle.to_bytes())
            file_record(database, workload, error=ERROR, algorithm=bundle.manifest.traits.algorithm)
        with database.reading() as connection, open_source(folder, None) as source:
            yield connection, source


@pytest.mark.parametrize(
    ("wanted", "answer"),
    [
        (PLAIN, PLAIN),
        (matmul(7, 8, 8), RANGED),
        (matmul(span(8, 17), 8, 8), None),
        (matmul(8, 8, 8, allow_tf32=True), PLAIN),
        (matmul(8, 8, 9), MAY_ROUND),  # a CPU has no TF32 to round to
        (matmul(8, 8, 8, max_error=2 * ERROR), PLAIN),
        (matmul(8, 8, 8, max_error=ERROR / 2), None),
        (matmul(8, 8, 8, constants=["b"]), None),
        (matmul(8, 8, 10), None),
        (BOUND, BOUND),
        (gemv(8, 8, 10, "float32"), BOUND),
        (gemv(3, 8, 8, "float32", constants=[]), RANGED),
        (matmul(2, 8, 11, bias=True, constants=["b", "bias"]), DECODING),
        (matmul(2, 8, 11, bias=True), None),
        (matmul(8, 8, 8, alpha=2), None),
        (conv(4, 2, 2, "float32", algorithm="implicit_gemm"), DIRECT),
        (conv(4, 2, 2, "float32", algorithm="winograd"), None),
    ],
)
def test_both_give_the_same_answer(stocked, wanted, answer):
    connection, folder = stocked
    found, kernel = records.find(connection, wanted, cpu_device().key), folder.best(wanted, "cpu")
    assert (found and found.record.workload) == (kernel and kernel.workload) == answer
