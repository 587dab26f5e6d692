"""``python -m torchpipe.demo``"""

from torchpipe.demo import main

main()
