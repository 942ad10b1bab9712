from argparse import Namespace
from types import SimpleNamespace

import pytest

from spark_uplift.cli.arguments import read_arguments
from spark_uplift.cli.main import main


@pytest.fixture
def parse():
    def parse(command, *words):
        args = Namespace()
        read_arguments(command, [str(word) for word in words], args)
        return args

    return parse


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. With the spark fixture, it uses that session."""

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
