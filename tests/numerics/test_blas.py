import numpy  # noqa: F401  (It loads the library that is limited.)
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from spark_uplift.numerics.blas import one_blas_thread


def threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.skipif(not threads(), reason="this numpy's linear algebra has no threads to set")
def test_the_limit_holds_until_the_last_of_two_fits_ends():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
