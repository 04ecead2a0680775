"""Gives a check's outcome in a form that two evaluators can be compared by."""


def answer(check, arguments):
    try:
        found = check.run(arguments)
    except Exception:
        return None
    return found and [id(item) for item in found]
