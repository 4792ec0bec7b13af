"""The page's benchmark still fits the page. Its times are not judged here."""

import re
import subprocess
import sys


def test_the_benchmark_opens_streams_and_scrolls():
    command = [sys.executable, "-m", "tools.page_speed", "--turns", "20", "--sections", "1", "--runs", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^(\w.*?): \d+", done.stdout, re.MULTILINE) == [
        "Opening 40 messages",
        "Streaming",
        "Scrolling up",
    ]
