"""Waits for what sends no event, such as a file or another process's state."""

import time

# Seconds after which a wait counts as a hang, even on a loaded machine.
PATIENCE = 120


def wait_until(condition):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {PATIENCE} s"
        time.sleep(0.01)
    return result
