"""What a runner provides, and how it reports what an exception cannot say.

This module and the runners are loaded in the compiler's own environment: Python 3.8 or later, with
NumPy and without nnrepro. A runner imports its compiler inside its functions.
"""

from __future__ import annotations

import contextlib
import glob
import inspect
import re
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterable, Mapping, Sequence, TypeVar

QUANTISED = "quantised"
"""The `precision` of a compiler that turns a floating-point model into one of integers."""

CPU = "cpu"
DEVICE = "device"
SIMULATOR = "simulator"
COMPILE_ONLY = "compile-only"
NEEDS_DEVICE = "needs a device"
"""These five are what `Runner.runs_on` may answer. A compiler that `NEEDS_DEVICE` cannot even compile here."""
MOST_NODES = 8
"""A verdict names up to so many of the nodes that were left to the CPU."""


class Unsupported(Exception):
    """The compiler says cleanly that it lacks these operators."""

    def __init__(self, *operators: str) -> None:
        super().__init__(", ".join(operators))
        self.operators = operators


class Fallback(Exception):
    """The compiler left the graph, or part of it, to the host."""

    operators: Sequence[str] = ()


class NotApplicable(Exception):
    """The model never reached the compiler, so there is no verdict."""


class Unavailable(Exception):
    """The compiler cannot work here with these options, whatever the model."""


class NoAnswer(Exception):
    """The board, or a server that the compiler needs, did not answer. There is no verdict, and the command stops."""


@dataclass(frozen=True)
class Setup:
    """Says how to install one release, where installing `distribution==release` on nnrepro's Python will not do."""

    pythons: Sequence[str] = ()
    """The Pythons that it runs on, such as "3.8". If nnrepro's is not one, the first comes from conda-forge."""
    packages: Sequence[str] | None = None
    """What to install in place of `distribution==release`."""
    extras: Sequence[str] = ()
    """What the options need beside the compiler. If nnrepro's environment lacks one, another environment is built."""
    without_dependencies: Sequence[str] = ()
    """These are installed last, and what their metadata asks for is ignored."""
    from_source: Sequence[str] = ()
    """The names of packages that have no wheels. No other package's build script is run."""
    cuda_torch: bool = False
    """Whether it needs PyPI's build of torch, which has CUDA. Otherwise a CPU build is used."""


@dataclass(frozen=True)
class Program:
    """Describes something that a compiler needs beyond wheels, such as a driver or the .NET runtime."""

    packages: Sequence[str] = ()
    """What to install from conda-forge, such as "dotnet-runtime=7"."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What to set for the worker. If a name ends in PATH, the value goes in front of the present one.

    `{prefix}` is where the packages went. `{packages}` and `{scripts}` are the interpreter's site-packages and bin.
    """
    is_present: Callable[[], bool] = lambda: False
    """Says whether this machine has its own. If so, nothing is installed or set."""
    advice: str = ""
    """What a repro script tells its reader to do, where the values of the variables are private."""


@dataclass(frozen=True)
class Level:
    """Describes a coarse switch, such as a lower optimisation level or another backend."""

    name: str
    workaround: str
    """The compiler's own code that selects it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The runner's options that select it."""
    selected: Callable[[], ContextManager[Any]] = contextlib.nullcontext
    """If no option selects it, this does, around the compile function and the runs."""
    fault: str = ""
    """Where the fault is if the model passes here, and at no level that is listed earlier."""
    skips: Sequence[str] = ()
    """The groups of passes that do not run at this level. If the failure stays, they are not searched."""


@dataclass(frozen=True)
class Passes:
    """Tells `nnrepro blame` about a compiler's passes. Any part may be left out.

    The context managers run in the worker, around the compile function and the runs of what it returns.
    """

    watched: Callable[[], ContextManager[Any]] | None = None
    """Reports what the compiler does, through `saw_pass`, `in_pass` and `saw_graph`."""
    switched_off: Callable[[Sequence[str]], ContextManager[Any]] | None = None
    """Switches off these passes, of those that `saw_pass` was given."""
    workaround: Callable[[Sequence[str]], str] = ", ".join
    """Returns the compiler's own code for what `switched_off` does. It must not import the compiler."""
    groups: Sequence[str] = ("",)
    """The groups that `saw_pass` may be given. They are searched in this order, up to the first that holds a cure."""
    running: Callable[[str], ContextManager[Any]] | None = None
    """Makes the runner run, with no further passes, a graph that `saw_graph` was given."""
    pass_in_log: Callable[[str], str] = lambda log: ""
    """Returns the pass in which the compiler failed, if its message and log say. It must not import the compiler."""
    levels: Sequence[Level] = ()
    """The one that changes the least comes first."""
    elsewhere: str = "the importer or a kernel"
    """Where the fault is if nothing cures it."""
    off_flag: str = ""
    """The flag that takes a list of passes to switch off, if there is one. `nnrepro fix` can then offer that."""


@dataclass(frozen=True)
class IssueForm:
    """Lays out the issue text of a bundle. docs/adding-a-compiler.md lists the facts that a section can name."""

    repository: str = ""
    """The project on GitHub, as "owner/name"; or its address, if it is on a GitLab."""
    sections: Mapping[str, str | Callable[[Mapping[str, Any]], str]] = field(
        default_factory=lambda: {
            "Description": "{about}",
            "To reproduce": "{steps}",
            "Log": "{log}",
            "Environment": "{environment}",
        }
    )
    """Maps each heading of the project's form to text with facts in braces, or to a function of the facts."""
    prefix: str = ""
    """What the project's titles start with."""
    attachments: Mapping[str, str] = field(default_factory=dict)
    """Maps text files that the compile function writes, and that maintainers ask for, to what each is."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Maps parts of the SDK that have versions of their own to the "module:attribute" that holds it."""


@dataclass(frozen=True)
class Capture:
    """Tells `nnrepro capture` how to see that a user's script gives a model to this compiler."""

    hooks: Mapping[str, str] = field(default_factory=dict)
    """Maps a module to the "module:function" that wraps its entry points, once the script has imported it."""
    packages: Sequence[str] = ()
    """A call that one of these packages makes is the compiler's own, and none of the script's."""
    backends: Sequence[str] = ()
    """Its names as a backend of `torch.compile`."""
    takes_programs: str = ""
    """If the script has imported this package, what it exports with `torch.export` is for this compiler."""


@dataclass(frozen=True)
class Approximation:
    """Describes an op that the compiler computes less exactly than its precision, by design.

    An error up to this size passes, and the verdict notes it. Take the size from a sweep of the function.
    """

    name: str
    """What a note calls it, such as "GELU"."""
    ops: Sequence[str]
    """The op; or a chain of ops that the compiler fuses, each reading the one before. The last one has the error."""
    absolute: float = 0.0
    """The largest error, where that does not depend on the size of the result."""
    relative: float = 0.0
    """For an error that is like noise: its root mean square, as a fraction of that of the result's row."""
    steps: float = 0.0
    """The largest error of an op that quantises or dequantises, in steps of its scale."""
    drops_a_bit: bool = False
    """For an op that dequantises: a channel of a weight loses its lowest bit, unless it fits int8 around its zero."""


@dataclass(frozen=True)
class Core:
    """What every runner has: a name, a package, and a function that compiles.

    `compile_onnx(path, inputs, **options)` returns a function from the dict of inputs to the list of
    outputs. `compile_torch(module, inputs, **options)` returns a function that is called like the
    module, with positional tensors. Either returns `None` if it compiled but has no device to run on.

    A `compile_onnx` that names the parameter `samples` gets the dicts of inputs to calibrate on.
    """

    name: str
    distribution: str
    """The package whose version is the compiler's release."""
    install: str
    """How a user gets it."""
    compile_onnx: Callable[..., Any] | None = None
    compile_torch: Callable[..., Any] | None = None
    prepare: Callable[[str], None] = lambda kind: None
    """Imports what this kind of model, such as "onnx", needs. It runs before the worker forks: start no threads."""
    compiles: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Maps any further kind of model to its compile function."""
    most_ops_in_a_piece: int | None = None
    """Set this if the compiler is very slow on many separate windows in one model. It then gets more, smaller ones."""
    keeps_process: bool = False
    """Whether one process may run check after check, until it dies or grows. If not, each gets a fresh fork.

    Set it only for a compiler that is slow to start, cannot start before the fork, and keeps nothing of a model.
    """

    def compile_for(self, kind: str) -> Callable[..., Any] | None:
        return self.compiles.get(kind) or getattr(self, f"compile_{kind}", None)

    @property
    def kinds(self) -> list[str]:
        """The kinds of model that it has a compile function for."""
        return [kind for kind in dict.fromkeys(["onnx", "torch", *self.compiles]) if self.compile_for(kind)]

    def taken(self, kind: str, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the `offered` keywords that the compile function has a parameter for."""
        function = self.compile_for(kind)
        parameters = inspect.signature(function).parameters if function else ()
        return {name: value for name, value in offered.items() if name in parameters}


@dataclass(frozen=True)
class Configuration:
    """What a user can set."""

    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Each option's values, the default first. A lone string default takes any text."""
    arguments: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    """Turns the options, with the dict `flags` among them, into the keywords of the compile function.

    Without it, each option is a keyword. It may raise `Unavailable`, and must not import the compiler.
    """
    prepare_options: Callable[[Mapping[str, Any]], None] | None = None
    """Imports what these options need. It runs after `prepare`, before the worker forks."""
    variables: Sequence[str] = ()
    """The prefixes of the environment variables that are its settings. Those of the user's shell become options."""
    own_variables: Sequence[str] = ()
    """The variables that the runner sets itself, so that a user cannot."""


@dataclass(frozen=True)
class Installation:
    """How to find the compiler, and how to install a release of it. These functions must not import it."""

    requirements: Callable[[str], Sequence[str]] = lambda release: ()
    """Lists what has to be installed beside a given release, past what its own metadata asks for."""
    setup: Callable[[str, Mapping[str, Any]], Setup] = lambda release, options: Setup()
    """Says how to install a release for these options."""
    extras_for: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Maps a kind of model to packages that only it needs. They count as `Setup.extras` for such a model."""
    programs: Callable[[Mapping[str, Any]], Sequence[Program]] = lambda options: ()
    """Lists what these options need beyond wheels, in whichever environment the compiler is."""
    needs: Sequence[str] = ()
    """Other distributions, without which the compiler does not count as installed."""
    modules: Sequence[str] = ()
    """Modules, without which the distribution is another compiler or a placeholder."""
    provided_by: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Maps modules that the compile function uses to the distributions that they need, where the names differ."""
    on_pypi: bool = True
    """Whether `name==release` may install it. Under a name that its makers do not publish, anyone could."""
    imported_release: Callable[[], str] | None = None
    """Returns the release where that is not the version of `distribution`. It alone runs in the worker."""
    releases: Sequence[str] = ()
    """The releases that `bisect` chooses from, if they do not come from a package index."""
    licence: str = ""
    """The licence of the compiler, as its makers state it."""
    tried: bool = True
    """Whether the runner has been run on the real SDK."""


@dataclass(frozen=True)
class Target:
    """What the compiled program runs on, and how it computes there."""

    chip: Callable[[Mapping[str, Any]], str] = lambda options: ""
    """Names the chip that these options compile for, as its makers do. They include each `flag.KEY`."""
    runs_on: Callable[[Mapping[str, Any]], str] | None = None
    """Says where programs compiled with these options run on this machine. It must not import the compiler."""
    board: Callable[[Mapping[str, Any]], str | None] = lambda options: None
    """Names the board that these options run on: "" if it has no name, and `None` if there is none.

    A board gets one job at a time, a run on it that goes past the time limit is `NoAnswer`, and no bundle names it.
    """
    runs_on_host: bool = False
    """What runs is a model of the compiled program, not the program. It can mismatch, but at best it is `compiled`."""
    precision: str | Callable[[Mapping[str, Any]], str] = "float64"
    """The finest floating-point type that the compiler computes in, or `QUANTISED`; or a function of the options."""
    host: str = ""
    """The compiler that runs what this one leaves to the CPU. A wrong result that it gives alone is not this one's."""
    sums_in_half: bool = False
    """Whether a float16 or bfloat16 op keeps its sums and inner steps in that type. Most compilers use float32."""
    approximations: Callable[[Mapping[str, Any]], Sequence[Approximation]] = lambda options: ()
    """Lists the ops that it approximates under these options."""
    needs_integers: bool = False
    """Whether it takes only models that are quantised already. One that is exported for it is then quantised too."""
    fixes_shapes: bool = False
    """Whether `compile_onnx` sets a model's dynamic dimensions to those of the inputs, as most NPUs need."""
    finer_flag: str = ""
    """The flag that takes a list of tensors to keep in a higher precision when it quantises. `nnrepro fix` sets it."""
    host_flag: str = ""
    """The flag that takes a list of op types to leave to the CPU. `nnrepro fix` sets it where nothing else helps."""


@dataclass(frozen=True)
class Messages:
    """How to read the compiler's errors and its log. Each is a regular expression."""

    refusals: Sequence[str] = ()
    """Patterns for errors that mean `unsupported`. The first group lists the operators."""
    reason_in_log: Mapping[str, str] = field(default_factory=dict)
    """Maps the stage "compile" or "run" to a pattern for the log line that says why, if exceptions do not say."""
    abort_in_log: str = ""
    """A pattern for the reason that the compiler logs before it aborts. `refusals` apply to it.

    A group named `fallback` matches an operator that was left to the CPU.
    """
    error_in_log: str = ""
    """A pattern for an error that the compiler logs before it carries on. The verdict is then `error`.

    Its last group, if it has one, is the message.
    """
    warning_in_log: str = r"^.*(?:\[W[:\]]|\b(?i:warn|warning)\b).*"
    """A pattern for a warning. An issue text quotes those that a model which passes does not get."""


@dataclass(frozen=True)
class TorchSupport:
    """What `compile_torch` can do beyond one forward call that returns a list of arrays.

    It is told more of the case if it names these parameters. `dynamic_axes` is empty, or has for each
    input a dict from axis to (name, smallest, largest or None). `several_calls` says whether the inputs will change.
    `backward` says whether autograd will be run through the results.
    """

    keeps_structure: bool = False
    """Compiled PyTorch models return nested outputs and write to their inputs, as eager does."""
    takes_torchscript: bool = False
    compiles_python: Callable[[Mapping[str, Any]], bool] = lambda options: False
    """Says whether it compiles any callable when that is called, for any arguments, as `torch.compile` does."""
    makes_sizes_symbolic: Callable[[Mapping[str, Any]], bool] = lambda options: False
    """Says whether it compiles a PyTorch model for any size from the first call on. A reduction then keeps to that."""
    after_fallback: Mapping[str, Any] = field(default_factory=dict)
    """The options under which a model that raised `Fallback` runs all the same. The judge then checks it with them."""


@dataclass(frozen=True)
class Runner(TorchSupport, Messages, Target, Installation, Configuration, Core):
    """Describes one compiler. It takes the fields of all its parts as keywords, and only `Core` is required.

    The last three parts each serve one command.
    """

    passes: Passes | None = None
    """What `nnrepro blame` can watch and switch off."""
    capture: Capture = Capture()
    issue_form: IssueForm = IssueForm()


Helper = TypeVar("Helper", bound=Callable[..., Any])


def plainly(short: Callable[..., Any]) -> Callable[[Helper], Helper]:
    """Marks a helper that only carries tensors or serves the harness. It changes nothing in a check.

    A repro script shows the lambda `short` in its place, unless the model has unusual dtypes, shapes or inputs.
    """
    return lambda helper: helper


def on_event(subject: str, value: Any) -> None:
    """The worker replaces this, to pass what the functions below report to nnrepro, even if the compiler crashes."""


def stage(name: str) -> None:
    """Mark the start of "compile" or "run". A check starts in "import"."""
    on_event("stage", name)


def next_call(number: int) -> None:
    """Mark the start of this call of the case, counted from 1. The jobs do that, and no runner has to."""
    on_event("call", number)


def simulated_by(name: str) -> None:
    """Say that from here on the program runs on this simulator, and not on a device. The verdict names it."""
    on_event("simulator", name)


def note(text: str) -> None:
    """Tell the user what the runner changed or assumed, such as a dimension that it fixed. Any verdict keeps it."""
    if text:
        on_event("notes", " ".join(text.split()))


def computes_in(precision: str) -> None:
    """Say that this model runs in another float type than `Runner.precision` gives, and that it was not quantised."""
    on_event("arithmetic", {"precision": precision})


def quantised(
    activation_bits: int = 8,
    weight_bits: int = 8,
    per_channel: bool = False,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    outliers: float = 0.0,
    least_range: float = 0.0,
    fused: Iterable[str] = (),
) -> None:
    """Say that the runner has quantised this model, and how. The reference then rounds and clips in the same way.

    `per_channel` says whether each output channel of a weight has a scale of its own. `ranges` maps the names of the
    model's tensors to the least and the greatest value that they can hold. Without it, the first call is taken to be
    the calibration. `outliers` is the share of a tensor's values that the quantiser may clip inside those ranges.
    It widens a range that is narrower than `least_range`. `fused` names the tensors that it never stores in
    integers, and which therefore cannot be where accuracy is lost.
    """
    listed = [[name, float(low), float(high)] for name, (low, high) in (ranges or {}).items()]
    bits = {"activation_bits": activation_bits, "weight_bits": weight_bits, "per_channel": per_channel}
    spans = {"ranges": listed, "outliers": outliers, "least_range": least_range, "fused": list(fused)}
    on_event("arithmetic", {"precision": QUANTISED, **bits, **spans})


def refuse_fallback(operators: Iterable[str]) -> None:
    """Raise `Fallback` if the compiler left any operators to the CPU."""
    if names := sorted(set(operators)):
        fallback = Fallback(f"left to the CPU: {', '.join(names)}")
        fallback.operators = names
        raise fallback


def left_to_host(operators: Iterable[str]) -> None:
    """Name the operators, if any, that the compiler left to the CPU, and carry on.

    The verdict is then `fallback`, unless the model fails outright. Raising `Fallback` would hide a wrong result.
    """
    try:
        refuse_fallback(operators)
    except Fallback as fallback:
        on_event("left_to_host", str(fallback))


def partly_on_host(message: str) -> None:
    """Like `left_to_host`, for a compiler that does not name the operators. `message` becomes the signature."""
    on_event("left_to_host", message)


def name_nodes_on_host(nodes: Iterable[str]) -> None:
    """Tell the verdict which nodes were left to the CPU, each with the compiler's reason if it gives one."""
    named = [" ".join(node.split()) for node in nodes]
    more = [f"and {len(named) - MOST_NODES} more"] if len(named) > MOST_NODES else []
    on_event("nodes_on_host", "; ".join([*named[:MOST_NODES], *more]))


def saw_pass(name: str, group: str = "", inside: str = "") -> None:
    """Name a pass that can be switched off. Leave out one that is known not to have changed the graph.

    A pass that is `inside` another is tried only once that one is blamed.
    """
    on_event("trace", {"name": name, "group": group, "inside": inside})


def in_pass(name: str) -> None:
    """Say which pass runs from here on, or "" for none. If the compiler then fails, it has failed in that pass."""
    on_event("trace", {"running": name})


def saw_graph(after: str, graph: str) -> None:
    """Hand over the graph as a pass has changed it, in any form that `Passes.running` takes.

    The first call gives the graph as it was imported.
    """
    on_event("trace", {"after": after, "graph": graph})


def release_numbers(release: str) -> list[int]:
    """Return the major and minor number of a release, such as [1, 20] for "1.20rc1"."""
    numbers = re.split(r"[^\d.]", release.lstrip("v"))[0].strip(".").split(".")
    return [int(number) for number in [*numbers, "0"][:2]]


def has_nvidia_gpu() -> bool:
    """Say whether NVIDIA's driver offers a GPU. It does not start CUDA, which would not survive a fork."""
    return bool(glob.glob("/dev/nvidia[0-9]*"))
