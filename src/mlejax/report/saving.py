"""The methods that save and pickle a result."""

from typing import Any, Self

from mlejax.report.archive import FilePath, write


class Savable:
    # `storage` and `loading` import the classes of results, so they are imported on use.

    def save(self: Any, path: FilePath) -> None:
        """Write the result to exactly `path`, for `mle.load`. The usual suffix is ``.npz``.

        The file holds every figure, label and problem, but neither the model nor the data.
        An existing file is replaced in one step, so a failure leaves it as it was.
        """
        from mlejax.report.storage import record_of

        write(record_of(self), path)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """A pickle holds what a saved file does: compiled code and data stay behind."""
        from mlejax.report.loading import unpickled
        from mlejax.report.storage import record_of

        return unpickled, tuple(record_of(self))

    # A result is immutable, so it is its own copy. One from `__reduce__` would lose the data.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
