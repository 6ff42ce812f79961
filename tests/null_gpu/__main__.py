"""Runs a command on the null GPU: python -m tests.null_gpu 86 tvlt-fast doctor"""

import os
import sys

from . import environment

sm, *command = sys.argv[1:]
os.execvpe(command[0], command, environment(int(sm)))
