"""The error that opening a library raises."""


class LoaderError(OSError):
    """The system loader refused a library. Its words are the text; Windows also gives a number."""

    def __init__(self, text: str, code: int | None = None) -> None:
        super().__init__(text)
        self.code = code
