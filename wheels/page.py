"""`python -m wheels.page FOLDER` adds SHA256SUMS to a release's files, and an index.html that `--find-links` reads.

The release workflow sets RELEASE_REPOSITORY to GitHub's `owner/name`. The page then links to the files of that
repository's release, and otherwise to the files beside it.
"""

from __future__ import annotations

import hashlib
import html
import sys
from pathlib import Path
from urllib.parse import quote

from wheels.compiler import VERSION
from wheels.toolchain import setting


def _file_url(name: str) -> str:
    repository = setting("RELEASE_REPOSITORY")
    return (f"https://github.com/{repository}/releases/download/v{VERSION}/" if repository else "") + quote(name)


def project_urls() -> dict[str, str]:
    """Returns where a released wheel's other files are. Errors and `deep-ep doctor` put these in their commands."""
    owner, _, name = setting("RELEASE_REPOSITORY").partition("/")
    if not name:
        return {}
    return {
        "Release files": f"https://{owner.lower()}.github.io/{name}/v{VERSION}/",
        "Source archive": _file_url(f"deep_ep-{VERSION}.tar.gz"),
    }


def write(folder: Path) -> None:
    files = sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])
    if not files:
        raise SystemExit(f"{folder} has no wheel and no sdist")
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    (folder / "SHA256SUMS").write_text("".join(f"{digest}  {name}\n" for name, digest in digests.items()))
    links = "".join(
        f'<a href="{_file_url(name)}#sha256={digest}">{html.escape(name)}</a><br>\n' for name, digest in digests.items()
    )
    (folder / "index.html").write_text(f"<!DOCTYPE html>\n<title>deep-ep {VERSION}</title>\n{links}")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
