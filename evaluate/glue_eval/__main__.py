"""Makes `python -m glue_eval` work."""

from glue_eval.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
