"""The errors that a user can cause. Each message names the cause and the remedy."""


class Error(Exception):
    """Base of every error that a user can cause."""


class SourceError(Error):
    """The program is malformed, or uses something that is not supported."""


class RangeError(SourceError):
    """An op cannot take a size that is known only at run time."""

    op = ""  # As messages name it; see `sizes.blaming`.
    question: tuple[int, str, int] | None = None  # A relation that holds at only some sizes.
    remedy = "give that axis a fixed size"

    def __str__(self) -> str:
        op = self.op or "the program"
        return f"{op} cannot take a range of sizes: {self.args[0]}; {self.remedy}"


class InputError(Error):
    """An argument or an array does not fit the program."""


class ConfigError(Error):
    """A target, launch configuration or strategy is malformed or illegal."""


class LimitError(Error):
    """The work exceeds a limit of the target and cannot be split to fit."""


class BundleError(Error):
    """A bundle cannot be read or written."""


class ToolError(Error):
    """A program from spirv-tools is missing, or rejected a shader."""


class DeviceError(Error):
    """Vulkan is missing, or the device cannot do what was asked."""


class CompileWarning(UserWarning):
    """A request was not followed; the results are right all the same."""
