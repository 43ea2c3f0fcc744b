"""What a stage is, what it is given to make its plans, and how a plan is stored.

`configure` asks every stage for its plans, and writes each to a file under data/plans. DVC runs a stage again when that
file or one of its inputs changes. So a plan holds every setting that changes the result, and nothing that differs
between machines: no absolute path, time, package version or `runtime` key.
"""

import dataclasses
import json
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from tokenkiln.core.context import RunContext
from tokenkiln.core.dvc_store import file_md5, open_store
from tokenkiln.core.errors import KilnError, Mistakes
from tokenkiln.core.files import to_json, write_atomic
from tokenkiln.core.ownership import write_placeholder
from tokenkiln.core.pins import Pins
from tokenkiln.core.retired import hand_over_work
from tokenkiln.core.settings import Settings, select_keys
from tokenkiln.core.terminal import withholding
from tokenkiln.core.user_code import script_hash

Plan = TypeVar("Plan")
Entry = TypeVar("Entry", bound=Settings)


@dataclass(frozen=True)
class PlanContext:
    """What a stage makes its plans from."""

    params: Settings  # all of params.yaml, which a stage reads through `section` and `entries`
    pins: Pins
    mistakes: Mistakes
    run_context: RunContext
    is_output: Callable[[Path, Path], bool]  # whether a file, found by searching a folder, is the pipeline's own
    plans: list[Any] = field(default_factory=list)  # the plans of the stages before this one

    @property
    def root(self) -> Path:
        """Return the workspace's folder."""
        return self.run_context.root

    def section(self, name: str, kind: type[Entry]) -> Entry:
        """Return the settings under one key of params.yaml, such as `pack`."""
        return select_keys(kind, getattr(self.params, name))

    def entries(self, group: str, kind: type[Entry]) -> dict[str, Entry]:
        """Return each entry of a group such as `sources` by name, cut down to the keys that `kind` has."""
        return {name: select_keys(kind, entry) for name, entry in getattr(self.params, group).items()}

    def names(self, group: str) -> list[str]:
        """Return the names of a group's entries."""
        return list(getattr(self.params, group))

    def plans_of(self, kind: type[Plan]) -> list[Plan]:
        """Return the plans of this type that earlier stages have made."""
        return [plan for plan in self.plans if isinstance(plan, kind)]


def for_each(
    group: str, kind: type[Entry], plan_entry: Callable[[str, Entry, PlanContext], Iterable[Plan]]
) -> Callable[[PlanContext], Iterator[Plan]]:
    """Make a stage's `plans` from a function that plans one entry of a group.

    A mistake in one entry is noted and the others are still planned, so that the user sees all mistakes at once.
    """

    def plans(ctx: PlanContext) -> Iterator[Plan]:
        for name, entry in ctx.entries(group, kind).items():
            if f"{group}.{name}" not in ctx.mistakes.entries:
                with ctx.mistakes.noting(f"{group}.{name}"):
                    yield from plan_entry(name, entry, ctx)

    return plans


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[Plan]):
    """One stage of the pipeline. `logits` runs per teacher and source: `logits@smol-chats` writes logits/smol/chats."""

    name: str
    version: int  # raise it when the same plan and inputs give other output, which makes every workspace run it again
    folder: str  # below data/
    per: tuple[str, ...] = ()  # the fields of its plan that tell its runs apart
    plan_type: type[Plan]
    plans: Callable[[PlanContext], Iterable[Any]] = lambda ctx: ()  # a step's are made by the stage that runs it
    run: Callable[[Plan, RunContext], None]

    steps: tuple["Stage[Any]", ...] = ()  # stages that it runs as its parts, of which DVC knows nothing
    optional_outputs: Collection[str] = ()  # those in dvc.yaml that not every run writes, which then get a placeholder
    model_work: Collection[str] = ()  # patterns for the files that cost a model's time, whose last copy is always kept
    user_code: Callable[[Plan], str | None] = lambda plan: None  # the key in params.yaml of a user's code that it runs
    verify: Callable[[Path, RunContext], Iterable[str]] = lambda folder, ctx: ()  # faults that checksums cannot show
    is_costly: Callable[[Plan], bool] = lambda plan: False  # `status` never tries such a run, and asks `estimate`
    estimate: Callable[[Plan, RunContext], str | None] | None = None
    needs_own_process: Callable[[Plan, RunContext], bool] = lambda plan, ctx: False  # the worker ends after such a run

    @property
    def outputs(self) -> str:
        """Return a pattern below data/ that matches the output of every run."""
        return self.folder + "/*" * len(self.per)

    def output(self, plan: Plan) -> tuple[str, ...]:
        """Return the parts of the path below data/ that the plan's run writes."""
        return (self.folder, *(getattr(plan, name) for name in self.per))

    def run_name(self, plan: Plan) -> str:
        """Return the name of the plan's run, such as `smol-chats`. It is empty for a stage that runs only once."""
        return "-".join(self.output(plan)[1:])

    def address(self, plan: Plan) -> str:
        """Return what DVC calls the plan's run, such as `logits@smol-chats`."""
        return f"{self.name}@{self.run_name(plan)}" if self.per else self.name

    def code(self, root: Path) -> object:
        """Return what stands for the stage's code: its version, its steps', and a hash of each edited script."""
        parts = [(stage.version, script_hash(root, stage.name)) for stage in (self, *self.steps)]
        values = [value for pair in parts for value in pair if value is not None]
        return values if len(values) > 1 else self.version

    def stored_plan(self, plan: Plan, root: Path, pins: Pins | None = None) -> dict[str, object]:
        """Return the content of the plan's file. It is also the key of a run's unfinished or reusable work."""
        stored = {"code": self.code(root), "plan": _without_defaults(plan)}
        key = self.user_code(plan)
        reads = (pins or Pins(root)).reads.get(key) if key else None
        return stored | {"files": reads} if reads else stored

    def execute(self, plan: Plan, ctx: RunContext) -> None:
        """Call `run`, under the lock for the plan's run."""
        private = getattr(plan, "private", False)
        errors = _withholding_errors(self.address(plan)) if private else nullcontext()
        with ctx.lock(self.address(plan)), withholding(private), errors:
            try:
                self.run(plan, ctx)
            except BaseException:
                hand_over_work(ctx)
                raise
        if ctx.scratch:
            return
        for name in self.optional_outputs:
            if not (path := ctx.output(*self.output(plan), name)).exists():
                write_placeholder(path)
        if self.user_code(plan):
            self._add_reads_to_plan(plan, ctx.root)

    def _add_reads_to_plan(self, plan: Plan, root: Path) -> None:
        """Write the plan's file as the next `configure` will. DVC hashes it only now, and so sees no change then."""
        path, reads = root / plan_path(self.name, self.run_name(plan)), self.stored_plan(plan, root).get("files")
        if reads and (stored := json.loads(path.read_bytes())).get("files") != reads:
            write_atomic(path, to_json(stored | {"files": reads}))
            if store := open_store(root):  # or else `dvc checkout` would take the file for unsaved work
                store.put(file_md5(path), path)


def plan_path(stage: str, run_name: str) -> str:
    """Return where a run's plan is stored, from the workspace's folder."""
    return f"data/plans/{stage}/{run_name}.json" if run_name else f"data/plans/{stage}.json"


def read_plan(root: Path, stage: str, run_name: str, kind: type[Plan]) -> Plan:
    """Return the plan that `configure` wrote for one run of a stage."""
    path = plan_path(stage, run_name)
    if not (root / path).exists():
        raise KilnError(
            f"{path} does not exist. Run `dvc repro`, or try one stage with overrides: "
            f"python -m stages.{stage} [NAME] key=value"
        )
    try:
        return msgspec.convert(json.loads((root / path).read_bytes())["plan"], kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise KilnError(f"{path} cannot be read ({error}). Run `dvc repro`, which writes it again.") from None


def _without_defaults(value: object) -> object:
    """Turn a plan into JSON values. Defaults are left out, so that a release which adds a key changes no plan."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    stored = {}
    for part in dataclasses.fields(value):
        default = part.default if part.default_factory is dataclasses.MISSING else part.default_factory()
        if getattr(value, part.name) != default:
            stored[part.name] = _without_defaults(getattr(value, part.name))
    return stored


@contextmanager
def _withholding_errors(address: str) -> Iterator[None]:
    """Replace an unexpected exception's text, which may quote a private task's prompt, with its type and place."""
    try:
        yield
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
        withheld = f"{address}: {type(error).__name__}, whose text is withheld because the task is private.\n{frames}"
        is_safe = isinstance(error, KilnError) or (isinstance(error, OSError) and error.errno)
        shown = error if is_safe else KilnError(withheld)
        try:
            raise shown from None
        finally:
            shown.__context__ = None  # its cause may quote one too
