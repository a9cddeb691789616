"""What a process has used."""

import os
import re
from pathlib import Path


def peak_megabytes(pid):
    return int(re.search(r"(?:VmHWM|VmRSS):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
