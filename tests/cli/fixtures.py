import io

import pytest

from skipstone.cli import main
from skipstone.cli.options import common
from tests.server.fakes import fake_model


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, and gives its status, stdout and stderr."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # `main` would leave it set for other tests.

    def run(*argv, stdin=b"", terminal=False):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        if terminal:
            monkeypatch.setattr("sys.stdin.isatty", lambda: True)
            monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def use_fake(monkeypatch):
    """Makes commands load a fake model, whose `prompts` lists the texts that it was sent."""

    def use(**fake_options):
        model, _ = fake_model(**fake_options)
        model.prompts, submit = [], model.submit

        def record(request, **options):
            model.prompts.append(model.tokenizer.decode(request.prompt))
            return submit(request, **options)

        model.submit = record
        monkeypatch.setattr(common, "load_model_from", lambda args: model)
        return model

    return use
