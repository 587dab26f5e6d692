"""Run scripts as ``python script.py`` would, each in a fork of this process, which has only imported packages.

Each line of input is a JSON list: the folder for the output, the working folder, the script and its arguments.
The answer is the script's exit status.
"""

import atexit
import gc
import importlib.machinery
import json
import os
import runpy
import sys
from pathlib import Path

import numpy
import torch
import torch._dynamo  # any optimizer imports this, which takes as long as torch itself


def compile_the_package():
    """Where Python writes no bytecode, each fork would compile torchpipe again. This runs none of it."""
    paths = Path(__file__).parents[2].glob("torchpipe/**/*.py")
    codes = {str(path): compile(path.read_bytes(), path, "exec") for path in paths}
    get_code = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = lambda self, name: codes.get(self.path) or get_code(self, name)


def serve():
    """Return only in a fork, with its request."""
    compile_the_package()
    importlib.import_module("torchpipe")
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    output, folder, *sys.argv = serve()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (1, 2):
        os.dup2(os.open(f"{output}/{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    os.chdir(folder)
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    torch.seed()  # forks would share their random numbers, which hides a missing seed
    numpy.random.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")
    # Taking torch's modules apart would take longer than most scripts.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
