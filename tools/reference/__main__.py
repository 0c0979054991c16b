import sys
from pathlib import Path

from tools.reference import FOLDER, write

write(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
