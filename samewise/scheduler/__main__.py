"""`python -m samewise.scheduler FOLDER`, which the front starts."""

import sys
from pathlib import Path

from samewise.scheduler.process import main

main(Path(sys.argv[1]))
