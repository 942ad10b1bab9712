import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from evaluation_rows import measured

from spark_uplift.errors import InputError
from spark_uplift.evaluation.results import Evaluation, ExperimentCheck

HOSTILE = "<script>document.title='run'</script> $\\frac$ O'Brien"


def evaluation(shuffled):
    rng = np.random.default_rng(0)
    x, arm = rng.uniform(-1, 1, 4000), rng.integers(0, 2, 4000)
    y = rng.random(4000) < 0.4 + 0.3 * arm * x
    arm = rng.permutation(arm) if shuffled else arm
    priced = {"money": 5.0 * y - 0.2 * arm, "yield": x, "spend": np.full(4000, 0.2)}
    measures = replace(
        measured(x, arm, y, segment=x < 0, rival=rng.random(4000), **priced), arms=["none", HOSTILE]
    )
    return Evaluation(
        beats_random=measures.beats_random(),
        doubt=None,
        on_training_rows=False,
        experiment=ExperimentCheck(HOSTILE, True, 0.95, measures.arm_table(), None, None, False, []),
        score="uplift",
        rival=HOSTILE,
        metrics=measures.metrics(),
        curve=measures.curve(),
        rival_curve=measures.curve("rival"),
        deciles=measures.deciles(),
        policies=measures.policies(),
        segments=measures.segments(pd.DataFrame({"rule": ["x ≥ 0", HOSTILE], "treatment": HOSTILE})),
        profit=measures.profit(),
        comparison=measures.comparison(),
        true_error=None,
        qini_error_bound=0.0,
        notes=[HOSTILE],
    )


@pytest.fixture(scope="module")
def found():
    return evaluation(shuffled=False)


def test_a_browser_shows_the_verdict_and_a_users_text_stays_text(found, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    page = found.to_html(tmp_path / "report.html")
    assert "<script" not in page and not re.search(r'(src|href)="(?!data:)', page)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/profile",
    ]
    command = [browser, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=90).stdout
    verdict = unescape(re.search(r'<p id="verdict">(.*?)</p>', dom)[1])
    assert verdict.startswith("The model beats random targeting") and HOSTILE in verdict
    assert dom.count("<img ") == 4 and "<script" not in dom
    assert re.search(rf"harms \d+% of the rows: {re.escape(HOSTILE)}", unescape(dom))


def test_shuffled_labels_find_nothing():
    result = evaluation(shuffled=True)
    assert result.verdict.startswith("Nothing was found")
    assert set(result.segments["finding"]) == {"unclear"}


def test_a_withheld_verdict_withholds_the_other_claims_too(found):
    text = str(replace(found, beats_random=False, doubt="assignment was not random."))
    assert text.startswith("No verdict can be given")
    assert not any(claim in text for claim in ("helped", "harmed", "On average", "changes profit"))


def test_a_notebook_gets_escaped_html_and_pictures(found):
    assert "&lt;script" in found._repr_html_() and "<script" not in found.experiment._repr_html_()
    assert all(found.plot(kind)._repr_png_()[0].startswith(b"\x89PNG") for kind in ("response", "segments"))
    with pytest.raises(InputError, match="Did you mean 'deciles'"):
        found.plot("decile")
