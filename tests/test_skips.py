"""`.ci/run` passes `--no-skips`, so that a missing program or file cannot leave it green."""

import subprocess
import sys

import pytest

SKIPS = {
    "in a test": "def test_it():\n    pytest.skip('lacking')",
    "in a fixture": "@pytest.fixture\ndef tool():\n    pytest.skip('lacking')\ndef test_it(tool): ...",
    "on import": "pytest.skip('lacking', allow_module_level=True)",
}


def run_pytest(folder, source, *flags):
    (folder / "test_it.py").write_text(f"import pytest\n{source}")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "conftest", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("where", SKIPS)
def test_a_skip_fails_only_with_the_flag(tmp_path, where):
    assert "1 skipped" in run_pytest(tmp_path, SKIPS[where]).stdout
    strict = run_pytest(tmp_path, SKIPS[where], "--no-skips")
    assert strict.returncode != 0
    assert "--no-skips forbids this. Skipped: lacking" in strict.stdout


def test_a_gpu_test_may_skip(tmp_path):
    done = run_pytest(tmp_path, "@pytest.mark.gpu\n" + SKIPS["in a test"], "--no-skips")
    assert (done.returncode, "1 skipped" in done.stdout) == (0, True)
