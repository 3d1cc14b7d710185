"""The key under which pytest's config holds the corpus run. It stands alone so that importing it costs nothing."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from nnrepro.plugin.running import CorpusRun

RUN: "pytest.StashKey[CorpusRun]" = pytest.StashKey()
