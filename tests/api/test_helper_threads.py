"""No job of the helper threads waits behind another."""

import threading
import time

from deep_ep._backends.background import Helpers


def test_a_thread_that_cannot_report_its_result_is_given_no_other_job():
    """Ctrl-C inside `concurrent.futures.wait` can leave a future locked for good."""
    helpers, may_end = Helpers(), threading.Event()
    first = helpers.submit(may_end.wait)
    with first._condition:
        may_end.set()
        while helpers.unfinished:
            time.sleep(0.01)
        assert helpers.submit(lambda: 7).result(timeout=5) == 7
    helpers.stop()


def test_jobs_in_turn_reuse_their_threads():
    helpers = Helpers()
    assert len({helpers.submit(threading.current_thread).result(timeout=5) for _ in range(200)}) < 10
    helpers.stop()
