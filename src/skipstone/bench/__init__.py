"""The benchmarks behind `skipstone bench`: one module or package each, over `harness`.

To add one, give its flags in `cli/bench/flags.py` and write a module of the same name with:

- `measure(args, progress)`, which takes the parsed flags and returns a JSON-ready `Report`;
- `draw(report)`, which yields the lines and tables that show the report to people;
- optionally `finish(args, report)`, which saves files or fails the command. It runs after the
  report is printed, so that an error there cannot lose the results.
"""
