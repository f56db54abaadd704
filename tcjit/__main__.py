"""The `tcjit` command. It imports the rest only where Ctrl-C is already handled."""

import sys


def main() -> None:
    try:
        from tcjit.cli import main as cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
