"""The pytest entry point. It loads the plugin only for `--corpus`, so other projects keep their own flags."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

PLUGIN = "nnrepro.corpus.plugin"


def pytest_load_initial_conftests(early_config: "pytest.Config", args: list[str]) -> None:
    if any(argument.partition("=")[0] == "--corpus" for argument in args):
        early_config.pluginmanager.import_plugin(PLUGIN)
