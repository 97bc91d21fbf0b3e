"""Puts records straight into a database, for tests of what reads them."""

from tests.making import bundle_of
from warptune_service.store import fleet, records
from warptune_workers.devices import find_device


def file_record(
    database, workload, latency_us=1.0, target="cpu", template=None, knobs=None, **fields
):
    device, bundle = find_device(target), bundle_of(workload, target, template, **knobs or {})
    schedules = bundle.manifest.schedules
    usual = {
        "error": 1e-7,
        "tf32": False,
        "algorithm": None,
        "schedule": schedules[0] if len(schedules) == 1 else {"buckets": schedules},
    }
    with database.writing() as connection:
        fleet.note_device(connection, fleet.device_row(device))
        records.add(
            connection,
            workload,
            bundle.to_bytes(),
            device=device.key,
            latency_us=latency_us,
            **usual | fields,
        )
