"""Registries from names to classes. Built-in classes are imported on first use."""

import pkgutil
from collections.abc import Callable, Mapping

from crnet_jax.errors import InputError, check_input
from crnet_jax.plugins import load_entry_points

_PLUGIN_HINT = (
    "Pass the file or module that registers it with --plugin, or import it before loading"
)


class Registry[T]:
    """The classes that implement one extension point.

    Args:
        kind: what the classes are, for error messages, as in "backbone".
        builtins: each built-in name with the `module:Class` reference of its class.
    """

    def __init__(self, kind: str, builtins: Mapping[str, str]) -> None:
        self._kind = kind
        self._builtins = dict(builtins)
        self._plugins: dict[str, type[T]] = {}
        # Also has the classes that a reloaded plugin replaced, whose instances may still exist.
        self._plugin_names: dict[type, str] = {}

    def register[Class: type](self, name: str) -> Callable[[Class], Class]:
        """Return a class decorator that registers its class as `name`.

        Running the same definition again, as in a notebook, replaces the earlier class.

        Raises:
            InputError: if `name` belongs to a different class.
        """

        def add_class(cls: Class) -> Class:
            previous = self._plugins.get(name, cls)
            check_input(
                name not in self._builtins and previous.__qualname__ == cls.__qualname__,
                f"cannot register {cls.__qualname__}: the {self._kind} name {name!r} is in use",
            )
            self._plugins[name] = cls
            self._plugin_names[cls] = name
            return cls

        return add_class

    def list_names(self) -> list[str]:
        """Return the built-in names, then those of plugins in the order of registration."""
        load_entry_points()
        return [*self._builtins, *self._plugins]

    def get_class(self, name: str, class_name: str | None = None) -> type[T]:
        """Return the class registered as `name`.

        Args:
            name: the registered name.
            class_name: the name of the expected class, if known, for the error message.

        Raises:
            InputError: if no class is registered as `name`.
        """
        if name in self._builtins:
            return pkgutil.resolve_name(self._builtins[name])
        if name not in self._plugins and name not in (names := self.list_names()):
            label = f"{name!r} (class {class_name})" if class_name else repr(name)
            raise InputError(
                f"the {self._kind} {label} is not registered; the registered names are "
                f"{', '.join(names)}. {_PLUGIN_HINT}"
            )
        return self._plugins[name]

    def get_name(self, cls: type[T]) -> str:
        """Return the name of exactly `cls`. A subclass needs a registration of its own.

        Raises:
            InputError: if `cls` is not registered.
        """
        for name, reference in self._builtins.items():
            if reference == f"{cls.__module__}:{cls.__qualname__}":
                return name
        check_input(
            cls in self._plugin_names,
            f"the {self._kind} class {cls.__qualname__} is not registered, so its models could "
            'not be loaded again; decorate it with the `register("name")` of its registry',
        )
        return self._plugin_names[cls]
