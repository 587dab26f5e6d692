"""All that only a GPU can tell, with no network: ``python -m benchmarks.gpu``, in a clone.

Each part runs in a process of its own for under four minutes, so that a crash or a hang costs only that part. The exit
status is 0 if all passed. Figures are reported and never fail a part. The goals for speed and memory are judged on all
output in ``--logs``, so the parts may come from several runs of this command.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import gpu_goals
from benchmarks.gpu_models import MODELS

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests"


class Part(NamedTuple):
    """Python's arguments, and the pattern of the rows in its output."""

    command: list[str]
    figures: str = r"^= (.*)"


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    rows: list[str]


def parts(device, small):
    def script(module, name):
        return Part(["-m", f"benchmarks.{module}", name, device, *(["--small"] if small else [])])

    def tests(path, *left_out):
        options = ["-m", "cuda", "-q", "--tb=short", "--show-capture=no", "--durations=5", "-p", "no:cacheprovider"]
        paths = [str(path), *(f"--ignore={each}" for each in left_out)]
        return Part(["-m", "pytest", *options, *paths], r"^((?:FAILED|ERROR) \S+|\d+ \w+.*(?= in [\d.]+s))")

    cases = {path.stem.removeprefix("test_").replace("_", "-"): path for path in sorted(TESTS.glob("gpu/test_*.py"))}
    return {
        "card": script("gpu_parts", "card"),
        "readme": script("gpu_parts", "readme"),
        "demo": Part(["-m", "torchpipe.demo", *(["--epochs=2"] if small else [])], r"^(Accuracy on .*)"),
        "resume": script("gpu_parts", "resume"),
        "one-rank": script("gpu_parts", "one_rank"),
        "feeds": script("gpu_parts", "feeding"),
        "tests/eager": tests(TESTS, TESTS / "compile", TESTS / "gpu"),
        "tests/compile": tests(TESTS / "compile"),
        **{f"cases/{name}": tests(path) for name, path in cases.items()},
        **{f"speed/{name}": script("gpu_speed", name) for name in MODELS},
    }


def log_of(name, logs):
    return logs / f"{name.replace('/', '-')}.txt"


def run(part, limit, log, environment):
    started = time.monotonic()
    with log.open("w") as output, tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.command],
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "ok" if process.wait(limit) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers, which could keep the card busy
            process.wait()
    text = log.read_text(errors="replace")
    rows = re.findall(part.figures, text, re.MULTILINE)
    if verdict == "FAILED":
        rows += [line for line in text.strip().splitlines()[-1:] if not re.search(part.figures, line)]
    return Outcome(verdict, time.monotonic() - started, rows)


def run_all(chosen, seconds, logs, environment):
    """Yields each part's name and Outcome, each within ``seconds``."""
    for name, part in chosen.items():
        yield name, run(part, seconds, log_of(name, logs), environment)


def tabulate(outcomes):
    """Print each outcome as it comes, and say whether all passed."""
    passed = True
    for name, outcome in outcomes:
        rows = f"\n{'':44}".join(outcome.rows)
        print(f"{name:26}{outcome.verdict:10}{outcome.seconds:4.0f} s  {rows}", flush=True)
        passed &= outcome.verdict == "ok"
        if name == "card" and outcome.verdict == "FAILED":
            break  # the README and the demo would pass on the CPU
    return passed


def judge(logs):
    paths = {name: log_of(f"speed/{name}", logs) for name in MODELS}
    outputs = {name: path.read_text(errors="replace") if path.exists() else "" for name, path in paths.items()}
    for line in gpu_goals.report(outputs):
        print(line)


def environment_for(device, wheels, site):
    """The wheels are unpacked into ``site``, which needs neither pip nor the right to install."""
    for wheel in wheels.glob("*.whl") if wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    paths = [ROOT, site, os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""  # the README and the demo take the best device that they see
    return environment


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to import from, such as tensorboardX's")
    parser.add_argument("--logs", type=Path, default=Path("runs/gpu"), help="the folder for each part's whole output")
    names = dict.fromkeys(each for name in parts("cpu", False) for each in (name.split("/")[0], name))
    parser.add_argument("--only", nargs="+", choices=names, metavar="PART", help=f"any of: {', '.join(names)}")
    parser.add_argument("--seconds", type=float, default=230, help="the most time for one part")
    parser.add_argument("--small", action="store_true", help="sizes that show that it runs, and measure nothing")
    options = parser.parse_args(arguments)
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels must name a folder with .whl files, and {options.wheels} has none")
    options.logs.mkdir(parents=True, exist_ok=True)
    chosen = parts(options.device, options.small)
    if options.only:
        chosen = {name: part for name, part in chosen.items() if {name, name.split("/")[0]} & {"card", *options.only}}
    with tempfile.TemporaryDirectory() as site:
        environment = environment_for(options.device, options.wheels, site)
        passed = tabulate(run_all(chosen, options.seconds, options.logs, environment))
    judge(options.logs)
    print(f"Each part's output is in {options.logs}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
