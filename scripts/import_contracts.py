"""A contract for import-linter. Its own contracts list what is forbidden, so they would miss a new dependency."""

import sys
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class SelfContained(Contract):
    """The `modules` may import only each other, the standard library and the `packages`.

    An import in `lazy_imports` is allowed too, if it is indented, as inside a function.
    """

    modules = fields.SetField(subfield=fields.StringField())
    packages = fields.SetField(subfield=fields.StringField())
    lazy_imports = fields.SetField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: object) -> ContractCheck:
        allowed = self.modules | self.packages | sys.stdlib_module_names
        faults = []
        for module in sorted(self.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(module) - allowed):
                edge = f"{module} -> {imported}"
                for detail in graph.get_import_details(importer=module, imported=imported):
                    number = detail["line_number"]
                    if edge not in self.lazy_imports:
                        faults.append(f"{edge} (l.{number})")
                    elif not _is_indented(module, number):
                        faults.append(f"{edge} (l.{number}) has to be inside a function")
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault)


def _is_indented(module: str, line_number: int) -> bool:
    source = Path(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    return source.splitlines()[line_number - 1].startswith(" ")
