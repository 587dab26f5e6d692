"""Run scripts as ``python script.py`` would, each in a fork of this process, which has imported only torch.

Each line of input is a JSON list: the folder for the output, the working folder, the script and its arguments.
The answer is the script's exit status.
"""

import gc
import json
import os
import runpy
import sys

import numpy
import torch
import torch._dynamo  # any optimizer imports this, which takes as long as torch itself


def serve():
    """Return only in a fork, with its request."""
    gc.freeze()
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
