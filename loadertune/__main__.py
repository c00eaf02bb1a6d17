import sys


def main() -> None:
    try:
        from loadertune import libraries

        libraries.prefer_libraries()
        from loadertune import cli  # slow enough to be interrupted

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
