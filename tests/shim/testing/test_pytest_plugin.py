import subprocess
import sys

from tests.support.documents import ROOT, python_blocks


def test_the_manuals_tests_pass_in_a_project_with_no_configuration(tmp_path):
    blocks = [code for _, code in python_blocks(ROOT / "docs/testing.md")]
    (tmp_path / "test_manual.py").write_text("\n\n".join(blocks))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout
    assert f"{sum(code.count('def test_') for code in blocks)} passed" in result.stdout
