"""Cuts gathered runner code down to what one compiler's options need, without changing its calls."""

import ast
import copy
from collections import Counter
from typing import Any

from nnrepro.reports.bundle.gather import Function, bound_name, names_bound

_VERDICTS = ("Fallback", "Unsupported")
_ERRORS = (*_VERDICTS, "NotApplicable", "Unavailable")


def reads(*trees: ast.AST) -> Counter[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return Counter(node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store))


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return copy.deepcopy(self._values.get(node.id, node))


def fix_parameter(function: Function, name: str, value: ast.expr) -> None:
    """Take the parameter away, and give its readers `value`."""
    arguments = function.args
    names = [argument.arg for argument in arguments.args]
    if name in names:
        if (default := names.index(name) - len(names) + len(arguments.defaults)) >= 0:
            del arguments.defaults[default]
        del arguments.args[names.index(name)]
    else:
        position = [argument.arg for argument in arguments.kwonlyargs].index(name)
        del arguments.kwonlyargs[position], arguments.kw_defaults[position]
    if any(name in names_bound(statement) for statement in function.body):
        function.body.insert(0, ast.Assign([ast.Name(name, ast.Store())], value))
    else:
        function.body = [_Substitute({name: value}).visit(statement) for statement in function.body]


def _is_constant(node: ast.AST) -> bool:
    is_made_of_constants = isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.UnaryOp | ast.Compare | ast.Subscript)
    parts = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return isinstance(node, ast.Constant) or (is_made_of_constants and all(map(_is_constant, parts)))


def _value(node: ast.expr) -> Any:
    return eval(ast.unparse(node), {"__builtins__": {}})  # only ever on constants


class _Fold(ast.NodeTransformer):
    """Takes the branches that constants decide, and drops what only the harness needs."""

    def __init__(self, keeps_handlers: bool) -> None:
        self._keeps_handlers = keeps_handlers

    def generic_visit(self, node: Any) -> Any:
        super().generic_visit(node)
        for field in ("body", "orelse"):
            if isinstance(block := getattr(node, field, None), list):
                block = [statement for statement in block if not isinstance(statement, ast.Pass)]
                end = next((i for i, s in enumerate(block) if isinstance(s, ast.Return | ast.Raise)), len(block))
                setattr(node, field, block[: end + 1] or [ast.Pass()] * (field == "body"))
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.Subscript) and _is_constant(node):
            return ast.Constant(value) if isinstance(value := _value(node), bool | str) else node
        return node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        return (node.body if _value(node.test) else node.orelse) if _is_constant(node.test) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return (node.body if _value(node.test) else node.orelse) if _is_constant(node.test) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        while len(node.values) > 1 and _is_constant(node.values[0]):
            decides = bool(_value(node.values[0])) == isinstance(node.op, ast.Or)
            node.values = node.values[:1] if decides else node.values[1:]
        return node if len(node.values) > 1 else node.values[0]

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        # A handler that only sorts an error into an outcome adds nothing to the error itself.
        sorts = (ast.Raise, ast.If)
        only_sorts = all(
            isinstance(handler.body[-1], ast.Raise) and all(isinstance(s, sorts) for s in handler.body)
            for handler in node.handlers
        )
        is_needed = node.finalbody or (self._keeps_handlers and reads(*node.handlers).keys() & set(_VERDICTS))
        return node.body + node.orelse if only_sorts and not is_needed else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if "stage" in reads(node) or _is_constant(node.value) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        last: Any = node.keywords[-1] if node.keywords else None
        if last and last.arg is None and isinstance(last.value, ast.Dict) and None not in last.value.keys:
            pairs: list[tuple[Any, ast.expr]] = list(zip(last.value.keys, last.value.values, strict=True))
            if all(_is_constant(key) for key, _ in pairs):
                node.keywords[-1:] = [ast.keyword(_value(key), value) for key, value in pairs]
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        self.generic_visit(node)
        return ast.Constant(_value(node)) if all(map(_is_constant, node.values)) else node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        is_text = isinstance(node.value, ast.Constant) and node.conversion == -1 and not node.format_spec
        return ast.Constant(str(_value(node.value))) if is_text else node


def _calls(module: ast.Module, function: Function) -> list[ast.Call] | None:
    """`None` unless the function is only ever called, and with all of its arguments by position."""
    calls = [n for n in ast.walk(module) if isinstance(n, ast.Call) and getattr(n.func, "id", "") == function.name]
    is_plain = not (function.args.vararg or function.args.kwarg or function.args.kwonlyargs or function.decorator_list)
    fit = all(
        len(c.args) == len(function.args.args) and not any(isinstance(a, ast.Starred) for a in c.args) for c in calls
    )
    return calls if is_plain and fit and len(calls) == reads(module)[function.name] else None


def _inline(module: ast.Module, function: Function, calls: list[ast.Call]) -> None:
    """Put the one expression of a helper where it is called."""
    result: Any = function.body[0].value if isinstance(function.body[0], ast.Return) else None
    if result is None or names_bound(result):
        return
    parameters = [argument.arg for argument in function.args.args]

    class Inline(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            self.generic_visit(node)
            given = dict(zip(parameters, node.args, strict=False))
            is_safe = all(isinstance(a, ast.Name | ast.Constant) or reads(result)[p] < 2 for p, a in given.items())
            return _Substitute(given).visit(copy.deepcopy(result)) if node in calls and is_safe else node

    Inline().visit(module)


def _drop_parameters(function: Function, calls: list[ast.Call]) -> None:
    """Those that nothing reads, or that every call gives the same constant."""
    for position, parameter in reversed(list(enumerate(function.args.args))):
        given = [call.args[position] for call in calls]
        is_fixed = isinstance(given[0], ast.Constant) and len(set(map(ast.dump, given))) == 1
        if is_fixed or not reads(*function.body)[parameter.arg]:
            fix_parameter(function, parameter.arg, given[0])
            for call in calls:
                del call.args[position]


def _hoist_imports(module: ast.Module, function: Function) -> None:
    for statement in list(function.body):
        if any(word in ast.unparse(statement) for word in ("os.environ", "sys.modules", "sys.path")):
            return  # what follows may have to be imported after it
        if isinstance(statement, ast.Import | ast.ImportFrom):
            function.body.remove(statement)
            module.body.insert(sum(isinstance(s, ast.Import | ast.ImportFrom) for s in module.body), statement)


def _drop_orphans(scope: ast.Module | Function, once_read: set[str], wanted: set[str]) -> None:
    """Remove what lost its last reader. An import that never had one is there for its effects."""
    orphans = once_read - reads(scope).keys() - wanted
    for statement in list(scope.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [alias for alias in statement.names if bound_name(alias) not in orphans]
            is_orphan = not statement.names
        elif isinstance(statement, Function | ast.ClassDef):
            is_orphan = statement.name in orphans or (
                statement.name not in wanted and reads(scope)[statement.name] == reads(statement)[statement.name]
            )
        else:
            is_orphan = isinstance(statement, ast.Assign) and all(ast.unparse(t) in orphans for t in statement.targets)
        if is_orphan:
            scope.body.remove(statement)


def simplified(body: list[ast.stmt], wanted: set[str], keeps_handlers: bool) -> list[ast.stmt]:
    """`wanted` are the functions that the script calls."""
    body = sorted(body, key=lambda statement: not isinstance(statement, ast.Import | ast.ImportFrom))
    module, before = ast.Module(body, []), ""
    once_read = {scope: set(reads(scope)) for scope in (module, *body)}
    while before != (now := ast.unparse(ast.fix_missing_locations(module))):
        before = now
        _Fold(keeps_handlers).visit(module)
        _drop_orphans(module, once_read[module], wanted)
        for function in [statement for statement in module.body if isinstance(statement, Function)]:
            _drop_orphans(function, once_read[function], set())
            ast.fix_missing_locations(module)
            _hoist_imports(module, function)
            if function.name not in wanted and (calls := _calls(module, function)):
                _drop_parameters(function, calls)
                _inline(module, function, calls)
    errors: dict[str, ast.expr] = dict.fromkeys(_ERRORS, ast.Name("RuntimeError", ast.Load()))
    return [_Substitute(errors).visit(statement) for statement in module.body]
