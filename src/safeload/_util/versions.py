"""Version numbers inside names."""


def numbers_in(text: str) -> tuple[int, ...]:
    """Return the numbers in a text, such as (12, 10) for "cuda-12.10". They sort by version."""
    digits = "".join([character if "0" <= character <= "9" else " " for character in text])
    return tuple(map(int, digits.split()))
