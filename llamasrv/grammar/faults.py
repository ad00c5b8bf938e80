"""llguidance's errors, for a user who has never seen the grammar that it was given."""

import re

DEAD_END = "it allows none of the model's tokens"
_LONGEST = 300
_PLACE_AND_SOURCE = re.compile(
    r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n( *\d+ \||<non-verbose/>).*", re.DOTALL
)


def explained(error: str) -> str:
    if error.startswith("NoExtension"):
        return DEAD_END
    if "recursion limit exceeded" in error:
        return "it is nested too deeply"
    if "grammar.symbols.len()" in error:
        return "it has too many parts for the parser, which holds about 65,000"
    if "Current row has" in error:
        return "too many choices, or optional properties, are open at one point of the text"
    error = _PLACE_AND_SOURCE.sub("", error).strip()
    return error if len(error) <= _LONGEST else error.rpartition("\nerror: ")[2][:_LONGEST]  # past a quoted pattern
