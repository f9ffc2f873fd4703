import sys

from deep_ep.cli import main

if __name__ == "__main__":
    sys.exit(main())
