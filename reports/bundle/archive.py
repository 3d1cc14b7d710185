"""Packs `repro.zip`, because GitHub refuses model files unless they are zipped."""

import io
import zipfile

from nnrepro.core.errors import InputError

MOST_BYTES = 25_000_000


def archive(files: dict[str, bytes]) -> bytes:
    """Return a zip archive of `files` that holds no dates or owners."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            zipped.writestr(member, content, zipfile.ZIP_DEFLATED)
    if buffer.tell() >= MOST_BYTES:
        megabytes = buffer.tell() / 1e6
        raise InputError(f"the archive would be {megabytes:.0f} MB, and GitHub takes 25; reduce the model first")
    return buffer.getvalue()
