"""Every error and warning that tcjit shows to a user."""


class Error(Exception):
    """The base of every error that tcjit raises for a user's mistake."""


class ProgramError(Error, ValueError):
    """The text of a program is not valid."""


class TypeMismatch(ProgramError, TypeError):
    """A program combines types that do not go together."""


class ArgumentError(Error, TypeError):
    """A call has the wrong number, kind, dtype or rank of arguments."""


class ShapeError(Error, ValueError):
    """The lengths given at a call do not fit the program."""


class OptionsError(Error, ValueError):
    """An option, or an options file, is not valid."""


class ScheduleError(OptionsError):
    """A schedule breaks a limit of its kernel or its device."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class DeviceError(Error, RuntimeError):
    """A GPU, its driver or its tool chain is missing, or refused a request."""


class BundleError(Error, RuntimeError):
    """A bundle has no code for a call, and the tool chain that would compile it is missing."""


class PlacementError(Error, ValueError):
    """The arguments of a call do not say on which device it should run."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed."""


class IndexOutOfRange(Error, IndexError):
    """A subscript that could only be checked while running left its tensor."""


class TuningError(Error, RuntimeError):
    """The tuner could not measure anything."""


class PerformanceWarning(UserWarning):
    """A small change of spelling would make a program several times faster."""


class ProgramWarning(UserWarning):
    """A program is valid, but probably does not say what its author meant."""


class RecompilationWarning(UserWarning):
    """A kernel keeps compiling, because one of its sizes keeps changing."""


class TuningWarning(UserWarning):
    """Tuning results are unused or unsaved, or a candidate gave a wrong answer."""
