"""`python -m warptune_service` is the `warptune` command, for a checkout that is not installed."""

from warptune_service.cli import main

main()
