from types import SimpleNamespace


def adjust(source, intake, settings):
    return source, SimpleNamespace(notes=[])
