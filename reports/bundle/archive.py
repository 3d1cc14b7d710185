"""`repro.zip`: GitHub refuses model files unless they are zipped."""

import io
import zipfile

from nnrepro.errors import InputError

MOST_BYTES = 25_000_000


def archive(files: dict[str, bytes]) -> bytes:
    """With no dates or owners in it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            zipped.writestr(member, content, zipfile.ZIP_DEFLATED)
    if buffer.tell() >= MOST_BYTES:
        raise InputError(
            f"the archive would be {buffer.tell() / 1e6:.0f} MB, and GitHub takes 25; reduce the model first"
        )
    return buffer.getvalue()
