"""Load and run tuned kernels, and talk to a warptune service.

The public interface is what `__all__` lists here and in `workloads`, `api`, `errors` and `torch`.
"""

from warptune._client import Client
from warptune._kernel import Kernel, load
from warptune.errors import BundleError, DeviceError, InputError, ServiceError, WarptuneError
from warptune.workloads import Workload, parse_workload, read_workloads

__version__ = "0.4.0"

__all__ = [
    "BundleError",
    "Client",
    "DeviceError",
    "InputError",
    "Kernel",
    "ServiceError",
    "WarptuneError",
    "Workload",
    "__version__",
    "load",
    "parse_workload",
    "read_workloads",
]
