"""The name under which users load the pytest plugin: `-p nnrepro.corpus.plugin`."""

from nnrepro.plugin.hooks import pytest_addoption, pytest_collect_directory, pytest_configure
from nnrepro.plugin.stash import RUN

__all__ = ["RUN", "pytest_addoption", "pytest_collect_directory", "pytest_configure"]
