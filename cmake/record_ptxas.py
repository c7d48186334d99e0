"""Runs an nvcc command, and saves what ptxas says of each kernel beside the object file.

scripts/budgets.py reads those reports. Nothing is checked here, so no install can fail on a budget.
"""

import re
import subprocess
import sys
from pathlib import Path

_REPORT_LINE = re.compile(rb"^(?:ptxas info|\s+\d+ bytes stack frame).*\n", re.MULTILINE)

if __name__ == "__main__":
    command = sys.argv[1:]
    done = subprocess.run([*command, "-Xptxas=-v"], stderr=subprocess.PIPE)
    report = Path(command[command.index("-o") + 1] + ".ptxas")
    report.write_bytes(b"".join(_REPORT_LINE.findall(done.stderr)))
    sys.stderr.buffer.write(_REPORT_LINE.sub(b"", done.stderr))
    sys.exit(done.returncode)
