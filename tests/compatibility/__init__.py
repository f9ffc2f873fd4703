"""Checks that programs and files made with an earlier release still work.

`releases/<version>/` holds what that release offered and wrote. It is never edited: a test that fails here has found a
change that would break a user. `record.py` says how to add a release.
"""

from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
