from tests.importers.conftest import graph

__all__ = ["graph"]
