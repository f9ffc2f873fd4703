"""Follows docs/tutorial.md as a reader would."""

import re
import shlex
import sys

from tests.docs.pages import TUTORIAL, blocks
from tests.installed.test_demo import run


def test_the_tutorial_prints_what_the_page_shows(tmp_path):
    (command,) = blocks(TUTORIAL, "sh")
    program, *arguments = shlex.split(command)
    assert program == "torchrun"
    (tmp_path / "tutorial.py").write_text("\n".join(blocks(TUTORIAL, "python")))

    # This is the torchrun of the Python under test, kept on the loopback interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    result = run(tmp_path, *torchrun, *arguments, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "".join(re.findall(r"^rank .*\n", result.stdout, re.MULTILINE)) == "".join(blocks(TUTORIAL, "text")) != ""
