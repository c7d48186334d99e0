"""Runs a script in a new interpreter, for settings that JAX reads only as it starts."""

import json
import os
import subprocess
import sys


def run(script, *arguments, **environment):
    """Runs a module of this folder, and returns the JSON on its last line of output."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-m", f"support.{script}", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])
