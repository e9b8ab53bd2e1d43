"""A call's arguments as a `Spec`, with what is needed to report on its solution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxgd._core.errors import InputError, listed, warn
from jaxgd._design.blocks import Data
from jaxgd._design.checksum import Checksum
from jaxgd._fitting.spec import Spec
from jaxgd._fitting.validation import Options, read_spec
from jaxgd._io.tables.by_term import by_column
from jaxgd._io.tables.columns import Table
from jaxgd._io.tables.encoding import Encoding
from jaxgd._io.tables.reading import Dropped, Reader, as_table
from jaxgd.losses import Loss
from jaxgd.targets import Target


@dataclass(frozen=True)
class Request:
    """The data and the options of the objective, with any table made into a matrix."""

    loss: Loss
    data: Data
    options: Options
    encoding: Encoding | None = None
    dropped: Dropped = Dropped()  # noqa: RUF009
    table: Table | None = None
    class_order: Sequence = ()  # that of a categorical y

    @classmethod
    def of(cls, given: Data, loss: Loss, options: Options, aside: Sequence = ()) -> "Request":
        """Return the request for the complete rows. Any text in `aside` names a column that is not a feature."""
        given = as_table(given)
        reader = Reader.of(given, loss, options.intercept, options.categorical, options.missing, aside)
        data, mask, dropped, class_order = reader.complete_cases(given)
        if mask is not None and not mask.any():
            raise InputError(
                f"there are no rows to fit. {dropped}" if dropped.rows else "weights are all zero, so no row counts"
            )
        if reader.spec is None:
            return cls(loss, data, options, dropped=dropped, class_order=class_order)
        counts = reader.level_counts()
        counts.add(data.X, mask)
        encoding, options_by_column = by_column(options._asdict(), counts, reader.offset)
        encoded = data._replace(X=encoding.encode(data.X, mask).X)
        return cls(loss, encoded, Options(**options_by_column), encoding, dropped, data.X, class_order)

    def spec(self) -> tuple[Spec, Target]:
        """Return the checked problem, and `y` as the loss reads it."""
        widths = None if self.encoding is None else self.encoding.widths_by_output
        spec, target = read_spec(self.loss, self.data, self.options, widths)
        if self.loss.classifies:
            target = target.in_order(self.class_order)
            spec = spec.in_memory(y=target.values)
        _require_names_of_classes(self.loss, target)
        spec = replace(spec, checksum=Checksum.of(spec.data))
        if self.encoding is not None:
            spec = replace(spec, labels=_Labels(self.encoding))
        return spec, target

    def warn(self, notes: str = "") -> None:
        """Give one warning of any dropped rows and of `notes`."""
        if message := f"{self.dropped} {notes}".strip():
            warn(message)


def _require_names_of_classes(loss: Loss, target: Target) -> None:
    """Refuse names that would put a formula, or a label in a summary, on another class's output."""
    if not loss.output_names or target.classes is None or target.outputs != loss.n_outputs:
        return
    labels = tuple(map(str, target.classes.tolist()))
    if labels != loss.output_names:
        raise InputError(
            f"the loss has an output for each class, in the order {listed(labels)}. "
            "Give its outputs those names, in that order; or make y a categorical column in theirs"
        )


@dataclass(frozen=True)
class _Labels:
    """What messages call each column, made when asked for because there may be millions."""

    encoding: Encoding

    def __getitem__(self, index: int) -> str:
        name = self.encoding.names[index]
        return f"column {index} ({name})" if self.encoding.is_plain else str(name)
