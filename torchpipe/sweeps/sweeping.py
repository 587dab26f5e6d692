"""``tp.sweep``: one run for each point of a grid."""

import contextlib
import inspect
import os
import traceback
from typing import Any

from torchpipe.distributed import ranks
from torchpipe.report.sweep_progress import SweepProgress
from torchpipe.storage import manifest
from torchpipe.storage.files import PathLike
from torchpipe.storage.remote import join, url_of
from torchpipe.storage.run_folder import RunDir
from torchpipe.sweeps.grid import Grid, Point, default_labels, points_of
from torchpipe.sweeps.member import Build, Member, Result, UnfitBuild
from torchpipe.sweeps.runs import Runs
from torchpipe.sweeps.workers import Outcomes, in_workers
from torchpipe.utils.errors import CheckpointError, PipelineError
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.tracebacks import in_place_of_traceback, short_traceback


@short_traceback
def sweep(
    build: Build, grid: Grid, *, run_dir: RunDir | PathLike | None = None, executor: Any = None, progress: bool = True
) -> Runs:
    """Run ``build(**point)`` for each point of a grid. Each member equals its run alone after ``tp.seed``.

    A member that fails does not stop the others. The failures are raised at the end as an ``ExceptionGroup``, whose
    attribute ``runs`` has the members that finished.

    Args:
        build: Returns a new Loop. Before each call, ``tp.seed`` gets the point's ``"seed"``, or 0. ``build`` gets that
            key only if it takes it. An argument named ``run_dir`` gets the member's RunDir, or None.
        grid: A mapping from keys to lists of values, for all their combinations; or a list of points.
        run_dir: A folder or URL, in which each member gets a folder that is named by its point. The same call then
            resumes the sweep, and a larger grid trains only what is new. A key at ``build``'s default is not new. A
            :class:`RunDir` passes its options on.
        executor: A ``concurrent.futures.Executor``, or Dask's or submitit's, whose workers run the members.
        progress: Whether to show the sweep's progress. The members show none.

    An empty grid, a key that ``build`` does not take, and two points that would share a folder, such as ``1`` and
    ``"1"``, are refused at once. In names, a class or function stands as its name, and a large object as its class and
    a checksum. Each point joins its Loop's ``hparams``. A KeyboardInterrupt has ``runs`` too.

    Finished members are built and compared with their checkpoints, as in a resume, and so are ``build``'s defaults.
    Members share caches and compiled kernels, and may share a Feed, whose position is put back, or a DataLoader, whose
    persistent workers restart. A model whose parameters or buffers an earlier member changed is refused. Under
    ``torchrun``, all ranks run each member, and a failure ends the sweep.

    If a worker dies, Dask resumes its member elsewhere. Under submitit that member fails, and in a process pool all
    unfinished ones do: call again, with a new pool. Members in one process take turns, since threads share the random
    generators. So give a Dask worker one thread, or its deaths also count against the members that wait there. A forked
    worker uses one torch thread. After ``torch.compile``, a pool needs the ``spawn`` context.

    Example::

        def build(lr):
            net = torch.nn.Linear(6, 3)
            opt = torch.optim.SGD(net.parameters(), lr)
            return tp.recipe(net, (x, y), optimizer=opt, criterion=torch.nn.CrossEntropyLoss(), epochs=2)

        runs = tp.sweep(build, {"lr": [0.01, 0.1], "seed": range(2)})
        assert runs.best("train/loss", over="seed") == {"lr": 0.1}
    """
    if not callable(build):
        raise PipelineError(
            f"sweep takes a function that returns a new Loop, and then a grid, not {short_repr(build)}."
        )
    root = run_dir if run_dir is None or isinstance(run_dir, RunDir) else RunDir(run_dir)
    if root is not None and root.path.is_file():
        raise PipelineError(f"run_dir={str(root)!r} is a file. Name a folder.")
    members = [Member(point, number) for number, point in enumerate(points_of(grid))]
    signature = inspect.signature(build)
    for member in members:
        member.arguments(signature)
    if root is not None:
        _give_folders(members, root, default_labels(signature))

    display = SweepProgress(len(members), is_shown=progress and ranks.rank() == 0)
    outcomes = (
        _here(build, members, display) if executor is None else in_workers(build, members, executor, display.show)
    )
    results: dict[int, Result] = {}
    failures: dict[int, Exception] = {}

    def finished() -> Runs:
        return Runs([(members[number], results[number]) for number in sorted(results)], build)

    try:
        with contextlib.closing(display), contextlib.closing(outcomes):
            for member, outcome in outcomes:
                if isinstance(outcome, UnfitBuild):
                    raise outcome
                if isinstance(outcome, Exception):
                    failures[member.number] = outcome
                else:
                    results[member.number] = outcome
                display.end_member(member.point.title, outcome if isinstance(outcome, Exception) else outcome.history)
        if failures:
            raise _grouped(failures, members)
    except BaseException as error:
        vars(error)["runs"] = finished()
        if isinstance(error, KeyboardInterrupt):
            vars(error).pop("__notes__", None)  # the member's note tells of a Loop that the user does not have
            resumes = " The same call resumes the sweep." if root is not None else ""
            in_place_of_traceback(error, f"Interrupted after {len(results)} of {len(members)} runs.{resumes}")
        raise
    return finished()


def _give_folders(members: list[Member], root: RunDir, defaults: dict[str, Any]) -> None:
    """A member without a folder of its own takes over one whose point differs only in keys at their defaults."""

    def call(labels: dict[str, Any], defaults: dict[str, Any]) -> str:
        given = {key: label for key, label in labels.items() if key not in defaults or label != defaults[key]}
        return Point({}, defaults | given).folder_name

    where, own = url_of(root) or root.path.absolute(), {member.point.folder_name for member in members}
    places = {record["sweep"]["name"]: record["sweep"] for _, record in manifest.runs_in(where) if "sweep" in record}
    free = {call(each["point"], each.get("defaults", {})): name for name, each in places.items() if name not in own}
    options = {key: getattr(root, key) for key in inspect.signature(RunDir).parameters if key != "path"}
    options["resume"] = True
    # To some functions 1 and 1.0 differ. In a grid that has both, the one that is spelled as the default goes first.
    for member in sorted(members, key=lambda each: Point({}, defaults | each.point.labels).folder_name not in free):
        place = places.get(member.point.folder_name)
        if place is not None and not root.allow_changes:
            _check_defaults(member.point, place.get("defaults", {}), defaults)
        member.name = None if place is not None else free.pop(call(member.point.labels, defaults), None)
        member.run_dir = RunDir(join(where, member.name or member.point.folder_name), **options)


def _check_defaults(point: Point, saved: dict[str, Any], defaults: dict[str, Any]) -> None:
    """A path is left out, since it changes when a sweep is moved."""
    for key in sorted(saved.keys() & defaults.keys() - point.labels.keys()):
        old, new = saved[key], defaults[key]
        if old != new and str(old) != str(new) and os.sep not in str(new):
            raise CheckpointError(
                f"The run {point.title} was made with the default {key}={old!r}, and build now has {key}={new!r}.",
                f"Put {key!r} in the grid, use another run_dir, or pass run_dir=tp.RunDir(..., allow_changes=True).",
            )


def _here(build: Build, members: list[Member], display: SweepProgress) -> Outcomes:
    for member in members:
        display.begin_member(member.point.title)
        try:
            result = member.run(build, display.logger)
        except Exception as error:
            if ranks.world_size() > 1:
                raise  # the other ranks may be waiting inside this member
            traceback.clear_frames(error.__traceback__)  # or its model would take the next member's memory
            yield member, error
        else:
            yield member, result


def _grouped(failures: dict[int, Exception], members: list[Member]) -> ExceptionGroup[Exception]:
    numbers = sorted(failures)
    for number in numbers:
        failures[number].add_note(f"torchpipe: in the member {members[number].point.title}")
    resumes = ", and the same call resumes the sweep" if members[0].run_dir is not None else ""
    message = f"{len(failures)} of {len(members)} runs failed. This error's .runs has the others{resumes}"
    return ExceptionGroup(message, [failures[number] for number in numbers])
