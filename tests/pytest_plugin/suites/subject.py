"""The module whose coverage `covered.py` is about."""


def name(number):
    if number == 1:
        return "one"
    if number == 2:
        return "two"
    if number == 3:
        return "three"
    return "many"
