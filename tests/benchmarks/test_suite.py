"""Following tests/gpu as it runs."""

import pytest

from benchmarks.gpu import suite


def test_each_outcome_is_sent_with_and_without_xdist(tmp_path):
    (tmp_path / "test_three.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('flags', ['--a 1'])\n"
        "def test_good(flags): pass\n"
        "def test_absent(): pytest.skip('needs 2 GPUs')\n"
        "def test_bad(): assert 0\n"
    )
    for options in ([], ["-n", "1"]):
        sent = []
        with pytest.raises(SystemExit):
            suite.pytest(sent.append, [*options, "--rootdir", str(tmp_path), str(tmp_path)])
        found = {test.partition("::")[2]: outcome for test, outcome in sent}
        assert found == {"test_good[--a 1]": "passed", "test_absent": "skipped", "test_bad": "failed"}
        assert len(sent) == 3
