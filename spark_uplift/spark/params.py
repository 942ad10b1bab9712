"""Spark ML Params, made from the one declaration of each parameter in `core.settings`."""

import inspect
from dataclasses import fields
from typing import Any, ClassVar, Self

from pyspark.ml.param import Param, Params

from spark_uplift.errors import InputError, suggestion
from spark_uplift.settings import Settings


class SettingsParams(Params):
    """A subclass that sets `settings_class` gets a Param for each of its fields."""

    settings_class: ClassVar[type[Settings]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for spec in fields(cls.settings_class) if "settings_class" in vars(cls) else ():
            setattr(cls, spec.name, Param(Params._dummy(), spec.name, spec.metadata["doc"]))

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._setDefault(**{spec.name: spec.default for spec in fields(self.settings_class)})
        self.setParams(**settings)

    def setParams(self, **settings: Any) -> Self:
        known = [spec.name for spec in fields(self.settings_class)]
        for name in settings:
            if name not in known:
                raise InputError(
                    f"{type(self).__name__} has no parameter {name!r}. {suggestion(name, known)}"
                )
        return self._set(**settings)

    def _settings(self) -> Any:
        """Checked here, because parameter grids bypass the setters."""
        return self.settings_class(
            **{spec.name: self.getOrDefault(spec.name) for spec in fields(self.settings_class)}
        )


def document(cls: Any) -> Any:
    """Show the parameters in `help` and in a notebook's completions."""
    cls.__signature__ = inspect.signature(cls.settings_class).replace(
        return_annotation=inspect.Signature.empty
    )
    lines = [f"{spec.name}: {spec.metadata['doc']}" for spec in fields(cls.settings_class)]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__), "", *lines])
    return cls
