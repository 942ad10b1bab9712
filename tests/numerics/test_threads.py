import threading
import time

import pytest

from spark_uplift.numerics.threads import in_parallel, stop_if_abandoned


def test_results_keep_their_order():
    slow_first = in_parallel(lambda n: time.sleep(0.02 * (n == 0)) or n, iter(range(20)), 3)
    assert list(slow_first) == list(range(20))


def test_a_failure_stops_the_work_in_other_threads_and_in_theirs():
    begun, finished = threading.Event(), []

    def long_work(_):
        begun.set()
        for _ in range(500):
            stop_if_abandoned()
            time.sleep(0.01)
        finished.append(True)

    def job(number):
        if number:
            return list(in_parallel(long_work, range(2), 2))
        begun.wait()
        raise KeyError

    with pytest.raises(KeyError):
        list(in_parallel(job, range(2), 2))
    assert not finished
    assert list(in_parallel(abs, [-1, -2], 2)) == [1, 2]
