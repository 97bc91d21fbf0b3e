from pathlib import Path

from warptune_service.importers.options import ModelOptions
from warptune_service.importers.reading import extract

CASES = Path(__file__).parent / "cases"


def read(path, **options):
    return extract(path, ModelOptions.parse(**options))
