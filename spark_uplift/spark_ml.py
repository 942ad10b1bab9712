"""What makes our classes stages of Spark ML where pyspark is installed, and lets them work where it is not."""

import copy
import inspect
import os
import time
import uuid
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from spark_uplift.errors import InputError, suggestion
from spark_uplift.models.storage import read_saved, write_saved


class _WithoutSpark:
    """As much of pyspark's Params as is used here."""

    def __init__(self) -> None:
        self.uid, self._given, self._defaults = f"{type(self).__name__}_{uuid.uuid4().hex[:12]}", {}, {}  # type: ignore[var-annotated]

    def _set(self, **values: Any) -> Self:
        self._given = self._given | values
        return self

    def _setDefault(self, **values: Any) -> None:
        self._defaults = self._defaults | values

    def _resetUid(self, uid: str) -> Self:
        self.uid = uid
        return self

    def isSet(self, name: str) -> bool:
        return name in self._given

    def getOrDefault(self, name: str) -> Any:
        return (self._defaults | self._given)[name]

    def copy(self) -> Self:
        return copy.copy(self)


try:
    from pyspark.ml import Estimator, Model
    from pyspark.ml.evaluation import Evaluator
    from pyspark.ml.param import Param, Params
    from pyspark.ml.util import MLReadable, MLWritable
    from pyspark.sql import SparkSession
except ImportError:
    if not TYPE_CHECKING:
        Params, Param, SparkSession = _WithoutSpark, None, None
        MLReadable, MLWritable = type("MLReadable", (), {}), type("MLWritable", (), {})
        Estimator = type("Estimator", (Params,), {"fit": lambda self, dataset: self._fit(dataset)})
        Model = type("Model", (Params,), {"transform": lambda self, dataset: self._transform(dataset)})
        Evaluator = type("Evaluator", (Params,), {"evaluate": lambda self, dataset: self._evaluate(dataset)})

__all__ = ["Estimator", "Evaluator", "Model", "Stage", "documented"]


class _Access:
    """Spark ML's writer and reader in one. With a session, Spark resolves the paths; it never starts one."""

    def __init__(self, stage: Any) -> None:
        self._stage, self._overwrite, self._spark = stage, False, None
        with suppress(Exception):  # No pyspark, or no session.
            self._spark = SparkSession.active()

    def session(self, spark: Any) -> Self:
        self._spark = spark
        return self

    def overwrite(self) -> Self:
        self._overwrite = True
        return self

    def option(self, key: str, value: Any) -> Self:
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        stage = self._stage
        metadata = {
            "class": f"{type(stage).__module__}.{type(stage).__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": self._spark.version if self._spark else "3.5.0",
            "uid": stage.uid,
            "paramMap": stage._given_params(),
            "defaultParamMap": {},
        }
        more, data = stage._saved()
        write_saved(path, metadata | more, data, self._overwrite, self._spark)

    def load(self, path: str | os.PathLike[str]) -> Any:
        metadata, data = read_saved(path, self._spark)
        if not {"uid", "paramMap"} <= set(metadata):
            raise InputError(f"The metadata at {path} is damaged. Copy it again whole, or retrain.")
        stage = self._stage._from_saved(os.fspath(path), metadata, data)
        return stage._resetUid(metadata["uid"]).setParams(**metadata["paramMap"])


class Stage(Params, MLReadable, MLWritable):
    """A subclass that sets `settings_class` gets a parameter for each of its fields."""

    settings_class: ClassVar[type]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for spec in fields(cls.settings_class) if Param is not None and "settings_class" in vars(cls) else ():
            setattr(cls, spec.name, Param(Params._dummy(), spec.name, spec.metadata["doc"]))

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._setDefault(**{spec.name: spec.default for spec in fields(self.settings_class)})
        self.setParams(**settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Every parameter's value, as scikit-learn asks for them."""
        return {spec.name: self.getOrDefault(spec.name) for spec in fields(self.settings_class)}

    def setParams(self, **settings: Any) -> Self:
        for name in settings.keys() - (known := self.get_params()).keys():
            raise InputError(f"{type(self).__name__} has no parameter {name!r}. {suggestion(name, known)}")
        return self._set(**settings)

    def set_params(self, **settings: Any) -> Self:
        return self.setParams(**settings)

    def _given_params(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_params().items() if self.isSet(name)}

    def _settings(self) -> Any:
        """Checked here, because parameter grids bypass the setters."""
        return self.settings_class(**self.get_params())

    def _saved(self) -> tuple[dict[str, Any], bytes | None]:
        """What it saves beside its parameters: more metadata, and data."""
        return {}, None

    @classmethod
    def _from_saved(cls, path: str, metadata: dict[str, Any], data: bytes | None) -> Self:
        return cls()

    def write(self) -> Any:
        return _Access(self)

    @classmethod
    def read(cls) -> Any:
        return _Access(cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.write().save(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.read().load(path)


def documented(cls: Any) -> Any:
    """Show the parameters in `help` and in a notebook's completions."""
    cls.__signature__ = inspect.signature(cls.settings_class).replace(
        return_annotation=inspect.Signature.empty
    )
    lines = [f"{spec.name}: {spec.metadata['doc']}" for spec in fields(cls.settings_class)]
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__), "", *lines])
    return cls
