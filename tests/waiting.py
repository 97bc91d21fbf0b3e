import time


def until(condition, limit_s=150.0):
    """The first true value of `condition()`. The limit is only there to end a test that hangs."""
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(0.05)
    return value
