import time


def until(condition, limit_s=60.0):
    """The first true value of `condition()`. Fails if none comes in time."""
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(0.05)
    return value
