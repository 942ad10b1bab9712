import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.deployment
def test_losing_a_worker_cached_blocks_or_an_executor_changes_no_bit(tmp_path, cluster_environment):
    script = Path(__file__).with_name("failing_cluster.py")
    environment = os.environ | cluster_environment | {"PYSPARK_PYTHON": sys.executable}
    run = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr[-3000:]
    result = json.loads(run.stdout.splitlines()[-1])
    assert len(set(result["digests"])) == 1
    assert len(result["killed"]) == 3 and all(result["killed"].values())
