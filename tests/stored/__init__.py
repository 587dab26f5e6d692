"""Files that each release wrote, which every later release must open. ``write.py`` records how they were made.

Never rewrite the stored files. The pickles name this package's modules, classes and functions, so those stay too.
"""

from pathlib import Path

RELEASES = [Path(__file__).with_name(f"release-{version}") for version in ("0.1.0", "0.2.0")]
