import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest

from spark_uplift import evaluate
from spark_uplift.errors import InputError

HOSTILE = "<script>document.title='run'</script> $\\frac$ O'Brien\" x=\""


def evaluation(shuffled, **options):
    rng = np.random.default_rng(0)
    x, arm = rng.uniform(-1, 1, 4000), rng.integers(0, 2, 4000)
    y = rng.random(4000) < 0.4 + 0.3 * arm * x
    arm = np.take(["none", HOSTILE], rng.permutation(arm) if shuffled else arm)
    rows = pd.DataFrame({"treatment": arm, "outcome": y, "uplift": 0.3 * x, HOSTILE: x > 0, "rival": x**2})
    result = evaluate(rows, control="none", feature_cols=[HOSTILE], compare_col="rival", **options)
    return replace(result, notes=[HOSTILE], rival=HOSTILE, importances={HOSTILE: 1.0})


@pytest.fixture(scope="module")
def found():
    words = {"currency": "<b>$", "labels": {"rows": HOSTILE, "outcome": HOSTILE}}
    return evaluation(shuffled=False, value=5, cost=0.2, **words)


def test_a_browser_shows_the_advice_first_and_a_users_text_stays_text(found, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    page = found.to_html(tmp_path / "report.html")
    assert (
        "<script" not in page and '" x="' not in page and not re.search(r'(src|srcset|href)="(?!data:)', page)
    )
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/profile",
    ]
    command = [browser, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=90).stdout
    verdict = unescape(re.search(r'<p id="verdict">(.*?)</p>', dom)[1])
    assert verdict.startswith("Target: treat the 4") and HOSTILE in verdict
    assert dom.index("That earns &lt;b&gt;$") < dom.index("Qini")
    assert dom.count("<img ") == 4 and "</script>" not in re.sub(r'="[^"]*"', "", dom)
    assert re.search(rf"harms \d+% of the {re.escape(HOSTILE)}: {re.escape(HOSTILE)}", unescape(dom))


def test_shuffled_labels_find_nothing():
    result = evaluation(shuffled=True)
    assert result.verdict.startswith("Undecided: gather more data. Nothing was found")
    assert set(result.segments["finding"]) == {"unclear"}


def test_a_withheld_verdict_withholds_the_other_claims_too(found):
    text = str(
        replace(found, recommendation="undecided", beats_random=False, doubt="assignment was not random.")
    )
    assert text.startswith("No verdict can be given")
    assert not any(claim in text for claim in ("pays", "loses", "earns", "beats", "slope"))


def test_a_notebook_gets_escaped_html_and_pictures(found):
    assert "&lt;script" in found._repr_html_() and "<script" not in found.experiment._repr_html_()
    assert all(found.plot(kind)._repr_png_()[0].startswith(b"\x89PNG") for kind in ("response", "segments"))
    with pytest.raises(InputError, match="Did you mean 'deciles'"):
        found.plot("decile")
