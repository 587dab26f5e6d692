"""All that only a GPU can tell, in eight minutes and with no network: ``python -m benchmarks.gpu``, in a clone.

Each part runs in a process of its own, so that a crash or a hang costs only that part. The exit status is 0 if all
passed. Figures are reported and never fail a part.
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

ROOT = Path(__file__).resolve().parents[1]


class Part(NamedTuple):
    """``seconds`` are kept for it, and it also gets what earlier parts have left. ``figures`` finds its rows."""

    seconds: float
    command: list[str]
    figures: str = r"^= (.*)"


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    rows: list[str]


def parts(device, small):
    def own(name):
        return ["-m", "benchmarks.gpu_parts", name, device, *(["--small"] if small else [])]

    demo = ["-m", "torchpipe.demo", *(["--epochs=2"] if small else [])]
    tests = ["-m", "pytest", "-m", "cuda", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    return {
        "card": Part(25, own("card")),
        "readme": Part(25, own("readme")),
        "demo": Part(30, demo, r"^(Accuracy on .*)"),
        "resume": Part(35, own("resume")),
        "one-rank": Part(25, own("one_rank")),
        "feeds": Part(25, own("feeding")),
        "tests": Part(160, [*tests, str(ROOT / "tests")], r"^((?:FAILED|ERROR) \S+|\d+ \w+.*(?= in [\d.]+s))"),
        "training": Part(145, own("speed")),
    }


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
            verdict = "ok" if process.wait(max(0, limit)) == 0 else "FAILED"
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
    """Yields each part's name and Outcome, all within ``seconds``."""
    deadline = time.monotonic() + seconds
    kept_for_later = seconds
    scale = seconds / sum(part.seconds for part in chosen.values())
    for name, part in chosen.items():
        kept_for_later -= part.seconds * scale
        yield name, run(part, deadline - time.monotonic() - kept_for_later, logs / f"{name}.txt", environment)


def tabulate(outcomes):
    """Print each outcome as it comes, and say whether all passed."""
    passed = True
    for name, outcome in outcomes:
        rows = f"\n{'':28}".join(outcome.rows)
        print(f"{name:10}{outcome.verdict:10}{outcome.seconds:4.0f} s  {rows}", flush=True)
        passed &= outcome.verdict == "ok"
        if name == "card" and outcome.verdict == "FAILED":
            break  # the README and the demo would pass on the CPU
    return passed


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
    parser.add_argument("--only", nargs="+", choices=list(parts("cpu", False)), help="run these parts")
    parser.add_argument("--seconds", type=float, default=470, help="the most time for all parts together")
    parser.add_argument("--small", action="store_true", help="sizes that show that it runs, and measure nothing")
    options = parser.parse_args(arguments)
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels must name a folder with .whl files, and {options.wheels} has none")
    options.logs.mkdir(parents=True, exist_ok=True)
    chosen = parts(options.device, options.small)
    chosen = {name: part for name, part in chosen.items() if not options.only or name in ("card", *options.only)}
    with tempfile.TemporaryDirectory() as site:
        environment = environment_for(options.device, options.wheels, site)
        passed = tabulate(run_all(chosen, options.seconds, options.logs, environment))
    print(f"Each part's output is in {options.logs}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
