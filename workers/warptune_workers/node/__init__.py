"""Takes batches from a service and reports on them: in its process, or as a Celery node."""
