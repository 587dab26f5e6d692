"""Files that release 0.1.0 wrote, which every later release must open. ``write.py`` records how they were made.

Never rewrite the stored files. The pickles name this package's modules, classes and functions, so those stay too.
"""

from pathlib import Path

STORED = Path(__file__).with_name("release-0.1.0")
