"""SQL, the service's only state. Each module has the queries on one subject."""
