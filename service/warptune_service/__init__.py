"""The REST API, the SQL store, the coordinator and the command line. Internal: names may change."""
